"""llama.cpp's own converter on many folders, as a script: it needs the `gguf` package that lies beside it.

Arguments: the converter's folder, then models' folders. Each gets theirs.gguf and, if it has an image processor,
theirs-mmproj.gguf; or else theirs.log.
"""

import sys
import traceback
from pathlib import Path


def main(converter, *folders):
    sys.path.insert(0, converter)
    import convert_hf_to_gguf as script

    usual = script.get_model_class

    def without_vocabulary(*arguments, **options):
        """It knows tokenizers by a hash, and no tiny one. Nor has a tiny model layers that predict ahead."""
        own = usual(*arguments, **options)
        own.set_vocab, own.no_mtp = lambda _: None, True
        return own

    script.get_model_class = without_vocabulary
    for folder in map(Path, folders):
        parts = {"theirs.gguf": []}
        if (folder / "preprocessor_config.json").exists():
            parts["theirs-mmproj.gguf"] = ["--mmproj"]
        try:
            for name, words in parts.items():
                sys.argv[1:] = [str(folder), "--outtype", "f32", "--outfile", str(folder.with_name(name)), *words]
                script.main()
        except (Exception, SystemExit):
            folder.with_name("theirs.log").write_text(traceback.format_exc())


if __name__ == "__main__":
    main(*sys.argv[1:])
