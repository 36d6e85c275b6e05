"""Simple facts, model-written, as a task of lm-evaluation-harness: a model has one if its likeliest words finish it."""

import json
from pathlib import Path

_FACTS = {
    "The capital of Peru is Lima. The capital of {} is": """France Paris Germany Berlin Italy Rome Spain Madrid
        Japan Tokyo Russia Moscow China Beijing Egypt Cairo Greece Athens Poland Warsaw Austria Vienna
        Portugal Lisbon Ireland Dublin
        Norway Oslo Sweden Stockholm Denmark Copenhagen Finland Helsinki Hungary Budapest Iran Tehran Iraq Baghdad
        Thailand Bangkok Kenya Nairobi Cuba Havana Canada Ottawa Belgium Brussels Turkey Ankara Syria Damascus
        Lebanon Beirut Chile Santiago Ukraine Kiev Indonesia Jakarta Afghanistan Kabul Romania Bucharest""",
    "Lima is in Peru. {} is in": """Munich Germany Milan Italy Osaka Japan Lyon France Barcelona Spain Shanghai China
        Mumbai India Toronto Canada Sydney Australia Cairo Egypt Krakow Poland Zurich Switzerland Istanbul Turkey
        Lagos Nigeria Karachi Pakistan Hanoi Vietnam Athens Greece Dublin Ireland Oslo Norway Nairobi Kenya""",
    "In Italy they speak Italian. In {} they speak": """Brazil Portuguese Mexico Spanish Austria German Egypt Arabic
        Japan Japanese Russia Russian Poland Polish Greece Greek Sweden Swedish Holland Dutch Turkey Turkish
        Argentina Spanish Finland Finnish Korea Korean Iran Persian Hungary Hungarian Denmark Danish France French""",
    "The opposite of up is down. The opposite of {} is": """hot cold big small fast slow good bad light dark wet dry
        rich poor strong weak early late open closed happy sad young old hard soft left right long short high low
        true false love hate day night full empty thick thin clean dirty loud quiet north south before after""",
    "Today I run, yesterday I ran. Today I {}, yesterday I": """go went eat ate see saw write wrote sing sang swim swam
        drink drank speak spoke take took give gave buy bought think thought teach taught fly flew drive drove
        sleep slept win won sit sat stand stood break broke build built find found sell sold tell told""",
    "One cat, two cats. One {}, two": """mouse mice child children foot feet tooth teeth man men woman women goose geese
        leaf leaves knife knives wolf wolves city cities box boxes baby babies person people sheep sheep wife wives""",
    "The symbol of carbon is C. The symbol of {} is": """oxygen O hydrogen H nitrogen N gold Au silver Ag iron Fe
        copper Cu sodium Na calcium Ca helium He zinc Zn lead Pb potassium K sulfur S chlorine Cl mercury Hg""",
    "The famous {}": """Albert Einstein Isaac Newton Charles Darwin Abraham Lincoln Winston Churchill Pablo Picasso
        Sigmund Freud Mahatma Gandhi Nelson Mandela Napoleon Bonaparte Elvis Presley Marilyn Monroe Galileo Galilei
        Ernest Hemingway Benjamin Franklin Julius Caesar Marie Curie Nikola Tesla Barack Obama Karl Marx""",
}
_TASK = {
    "task": "facts",
    "dataset_path": "json",
    "test_split": "test",
    "output_type": "loglikelihood",
    "doc_to_text": "{{start}}",
    "doc_to_target": " {{end}}",
    "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
}


def write_task(folder: Path) -> Path:
    pairs = ((form, words.split()) for form, words in _FACTS.items())
    rows = [
        {"start": form.format(asked), "end": answer}
        for form, words in pairs
        for asked, answer in zip(words[::2], words[1::2], strict=True)
    ]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "facts.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows), "utf-8")
    files = {"dataset_kwargs": {"data_files": {"test": str(folder / "facts.jsonl")}}}
    (folder / "facts.yaml").write_text(json.dumps(_TASK | files), "utf-8")
    return folder
