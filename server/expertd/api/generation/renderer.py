"""Renders any chat with a model's chat template."""

from functools import cached_property
from typing import Any

from expertd.api.generation import probes
from expertd.api.generation.control_tokens import ControlTokens
from expertd.api.generation.fitting import fit_messages, fit_tools
from expertd.api.parsers import ChatFormat
from expertd.api.parsers.history import MessageDict
from expertd.runtime.imports import torch_hidden


class ChatRenderer:
    def __init__(self, hf: Any, source: str, format: ChatFormat, controls: ControlTokens) -> None:
        """`hf` is transformers' tokenizer, and `source` is the text of all its templates."""
        # `apply_chat_template` drops a null content, by which DeepSeek's templates know a turn of calls.
        with torch_hidden():
            from transformers.utils.chat_template_utils import render_jinja_template

        self._render_jinja = render_jinja_template
        self._hf, self._source, self._format, self._controls = hf, source, format, controls
        self._traits: dict[bool, probes.TemplateTraits] = {}

    def render(self, messages: list[MessageDict], **variables: Any) -> str:
        """Returns the prompt, with placeholders for the control tokens that the inputs spell out.

        Raises ValueError if the template refuses the chat.
        """
        if not self._source:
            raise ValueError("this model has no chat template; use /v1/completions, or see --chat-template")
        try:
            self._controls.check_size([messages, variables])
            messages = list(map(self._controls.escape_message, messages))
            variables = {name: self._controls.escape(value) for name, value in variables.items()}
        except RecursionError:
            raise ValueError("a tool or a call is nested too deeply") from None
        traits = self.traits(with_tools=bool(variables.get("tools")))
        continued = bool(variables.get("continue_final_message"))
        if variables.get("tools"):
            variables["tools"] = fit_tools(variables["tools"], traits)
        messages = fit_messages(messages, traits, continued=continued)
        try:
            return self._apply(messages, **variables)
        except ValueError:
            if not continued or len(messages) < 2 or not _is_plain_answer(messages[-1]):
                raise
        return self._prefill(messages, variables)

    def traits(self, *, with_tools: bool) -> probes.TemplateTraits:
        """A model may have another template for requests with tools."""
        if with_tools not in self._traits:
            self._traits[with_tools] = probes.learn_traits(self._apply, self._source, with_tools=with_tools)
        return self._traits[with_tools]

    def effort_variables(self, effort: str) -> dict[str, Any]:
        """The template gets the nearest effort that it has, and the higher of two that are as near."""
        rank = probes.EFFORTS.index
        nearest = min(reversed(self._efforts), key=lambda one: abs(rank(one) - rank(effort)))
        return probes.effort_variables(effort, nearest)

    @cached_property
    def _efforts(self) -> list[str]:
        return probes.learn_efforts(self._apply, self._source)

    def _prefill(self, messages: list[MessageDict], variables: dict[str, Any]) -> str:
        """Writes an answer that the template would rewrite, as for its reasoning, after the turn's header."""
        opening = {"continue_final_message": False, "add_generation_prompt": True}
        prompt, answer = self._apply(messages[:-1], **variables | opening), str(messages[-1]["content"])
        if thinking := self._controls.opening_reasoning(answer):
            before, opener, after = prompt.rpartition(thinking.open)
            if opener and after.strip() in ("", thinking.close):
                prompt = before
        return _checked(prompt + answer)

    def _apply(self, messages: list[MessageDict], **variables: Any) -> str:
        tools = variables.get("tools")
        try:
            (text,), _ = self._render_jinja(
                conversations=[self._format.adapt(messages, tools or [])],
                chat_template=self._hf.get_chat_template(None, tools),
                **self._hf.special_tokens_map | variables,
            )
        except Exception as error:  # a template can raise anything
            reason = self._controls.unescape(str(error))[:500]
            raise ValueError(f"the model's chat template refused them: {reason}") from error
        return _checked(text)


def _is_plain_answer(message: MessageDict) -> bool:
    return message["role"] == "assistant" and not message.get("tool_calls")


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("the prompt holds half of a surrogate pair, which is not text") from None
    return text
