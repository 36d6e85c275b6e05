"""A build in GenAI with its default settings, one prompt at a time."""

from collections.abc import Sequence
from functools import cached_property
from importlib.metadata import version
from typing import Any

import openvino_genai as genai

from qpipe.checkpoint.tensors import Array
from qpipe.errors import one_line
from qpipe.evaluate.runner import Question, Reply, Runner, is_done, reply_of
from qpipe.support.progress import track
from qpipe.targets.openvino.generation import Tokens
from qpipe.targets.openvino.pipelines import EXACT, modes_of, open_pipeline
from qpipe.targets.openvino.scorer import Scorer, read_graph
from qpipe.targets.trial import Opening


class GenAiRunner(Runner):
    """Without a `pipeline`, it opens one on the CPU when it is first asked."""

    def __init__(self, opening: Opening, pipeline: Any = None, device: str = "CPU") -> None:
        self._opening, self._given = opening, pipeline
        self.name = f"OpenVINO GenAI {version('openvino-genai')} on {device}"

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer(read_graph(self._opening.build), self._opening.threads, EXACT)

    @cached_property
    def _pipeline(self) -> Any:
        vars(self).pop("_scorer", None)  # one compiled copy at a time
        build = self._opening.build
        return self._given or open_pipeline(build, modes_of(build, "CPU")[0], "CPU", self._opening.threads)

    def templates(self) -> list[Any]:
        """optimum-intel reads the one in transformers' files."""
        in_files = self._opening.own_tokenizer().chat_template
        return [self._pipeline.get_tokenizer().chat_template, *filter(None, [in_files])]

    @cached_property
    def _stops(self) -> set[int]:
        config = self._pipeline.get_generation_config()
        return {*config.stop_token_ids, config.eos_token_id}

    def logits(self, tokens: Array) -> Array:
        return self._scorer(tokens)

    def ends_on(self, token: int) -> bool:
        return token in self._stops

    def answer(self, questions: Sequence[Question]) -> list[Reply]:
        return [self._reply(own) for own in track(questions, f"answers: {self.name}")]

    def _reply(self, question: Question) -> Reply:
        pipeline, streamer = self._pipeline, Tokens(lambda own: is_done(own, question, self._opening.tokenizer))
        config, tokenizer, text = pipeline.get_generation_config(), pipeline.get_tokenizer(), question.text
        config.do_sample, config.num_beams, config.num_return_sequences = False, 1, 1
        config.max_new_tokens, config.min_new_tokens, config.apply_chat_template = question.limit, 0, False
        config.repetition_penalty = 1.0 if question.is_plain else config.repetition_penalty
        try:
            if question.messages:
                text = tokenizer.apply_chat_template(list(question.messages), True, tools=list(question.tools) or None)
            if isinstance(pipeline, genai.LLMPipeline):
                given = tokenizer.encode(text, add_special_tokens=not question.messages)
                pipeline.generate(given, config, streamer)
            else:  # it takes text alone, and applies the template by itself to a chat
                chat = genai.ChatHistory(list(question.messages))
                chat.set_tools(list(question.tools))
                config.apply_chat_template = bool(question.messages)
                pipeline.generate(chat if question.messages else text, generation_config=config, streamer=streamer)
        except RuntimeError as error:
            return Reply(error=one_line(error))
        return reply_of(streamer.tokens, question.limit, self._stops, self._opening.tokenizer)
