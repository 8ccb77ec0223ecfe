"""From a conversation to the texts that are trained.

An answer is trained after exactly the text that prompts it at inference, and up to the token at which the
model must stop. Turns share an example only where that gives each of them those same tokens.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise

from trainready_runtime.data.formatted import FormattedText
from trainready_runtime.data.messages import Chat, Message
from trainready_runtime.data.reasoning import with_reasoning_apart, without_reasoning
from trainready_runtime.data.templates import Template, ensure_template
from trainready_runtime.data.tokens import Marked, Seams, Tokenizer, added_start, token_ids
from trainready_runtime.data.traits import Traits
from trainready_runtime.data.turns import Turn, TurnRenderer

__all__ = ["ChatFormat", "Marked", "added_start", "ensure_template"]

_MANY_TURNS = 12  # above this, rendering every prefix of a conversation costs more than rendering windows
_CHARACTERS_A_TOKEN = 32  # at most


class ChatFormat:
    """Renders rows with the tokenizer's template, and keeps that template equal to what was rendered."""

    def __init__(self, tokenizer: Tokenizer, options: Sequence[str] = ()) -> None:
        self._tokenizer = tokenizer
        self._traits = Traits(Template.of(tokenizer, options), tokenizer)
        self._template = self._traits.template
        self._seams = Seams(tokenizer)
        self._rows: Counter[bool] = Counter()  # by whether they have reasoning
        self._update_tokenizer()

    @property
    def ends(self) -> tuple[str, ...]:
        """The tokens at which generation stops."""
        return self._traits.ends

    def pieces(self, chat: Chat, limit: int | None = None) -> list[Marked]:
        """The examples that between them train each answer once. Most beyond `limit` tokens are left out."""
        if self._formatted.is_prompt(chat):
            marked = self._formatted.marked("".join(message["content"] for message in chat.messages))
            return [marked] if marked.spans else []
        trained = [index for index, message in enumerate(chat.messages) if index and _is_trained(message)]
        if not trained:
            return []
        chat = Chat(chat.messages[: trained[-1] + 1], chat.tools)
        renderer, messages = self._prepare(chat, [chat.messages[index] for index in trained])
        trained = [index for index in trained if _is_trained(messages[index])]
        if len(trained) > 1 and not renderer.can_prompt(messages[: trained[0]]):
            del trained[0]
        if len(trained) > _MANY_TURNS and (whole := self._in_one_piece(renderer, messages, trained)):
            return [whole]
        pieces: list[Marked] = []
        for turn in self._turns(renderer, messages, trained, limit):
            shares = pieces and self._leads_to(pieces[-1], turn)
            pieces.append(_marked(turn, pieces.pop().spans if shares else []))
        return pieces

    def pair(self, chosen: Chat, rejected: Chat) -> list[Marked]:
        """The last answer of each side, after the same prompt."""
        answers = [side.messages[-1] for side in (chosen, rejected)]
        sides = []
        for side in (chosen, rejected):
            if self._formatted.is_prompt(side):
                marked = self._formatted.marked("".join(message["content"] for message in side.messages))
                sides.append(Marked(marked.text, marked.spans[-1:]))
            elif len(side.messages) > 1 and _is_trained(side.messages[-1]):
                renderer, messages = self._prepare(side, answers, counted=side is chosen)
                sides.append(_marked(renderer.last_turn(messages), []))
            else:
                sides.append(Marked("", []))
        return sides

    def prompt(self, chat: Chat) -> Marked:
        if self._formatted.is_prompt(chat):
            return Marked(self._formatted.started(chat.messages[0]["content"]), [])
        renderer, messages = self._prepare(chat, [])
        return Marked(renderer.prompt(messages), [])

    def formatted(self, text: str) -> Marked | None:
        """Text to which the template was applied before it came here; None for any other."""
        return self._formatted.marked(text) if self._formatted.is_conversation(text) else None

    def spells_out_tools(self, chat: Chat) -> bool:
        """Whether the template would drop this row's tools or calls, so that they are written as text."""
        return chat.uses_tools and self._traits.spells_out_tools

    def notices(self) -> list[str]:
        """What the user should know about the rows so far."""
        count = self._rows[True]
        option = self._traits.disabled_thinking if count else None
        if not option:
            return []
        rows = "1 row" if count == 1 else f"{count:,} rows"
        thinking = f"{option.name}={str(option.on).lower()}"
        if self._thinking_is_refused:
            return [
                f"the reasoning of {rows} was left out, because `{option.name}` turns thinking off; "
                f"`--template-option {thinking}` trains it"
            ]
        default = "and that is now its default" if self._mostly_reasons else "which requests must ask for"
        return [f"for the reasoning of {rows}, the chat template was given `{thinking}`, {default}"]

    @cached_property
    def _formatted(self) -> FormattedText:
        return FormattedText(self._traits, self._tokenizer.bos_token or "")

    @property
    def _thinking_is_refused(self) -> bool:
        """Whether the user has turned thinking off."""
        option = self._traits.disabled_thinking
        return option is not None and option.name in self._template.options

    @property
    def _mostly_reasons(self) -> bool:
        return 0 < self._rows[True] >= self._rows[False]

    def _update_tokenizer(self) -> None:
        template = self._template
        if self._mostly_reasons and not self._thinking_is_refused:
            template = template.with_options(self._traits.thinking_on)
        if template.options or template.fallbacks or self._rows[True]:
            self._tokenizer.chat_template = template.to_save()

    def _prepare(
        self, chat: Chat, answers: list[Message], *, counted: bool = True
    ) -> tuple[TurnRenderer, list[Message]]:
        """Fits the template to the conversation, of which `answers` are trained, and the messages to it."""
        traits = self._traits
        reasons = any("reasoning_content" in self._apart(answer) for answer in answers)
        messages = [self._fitted(message) for message in traits.with_accepted_ids(chat).messages]
        before = (self._template.fallbacks, self._mostly_reasons)
        needed = traits.fallbacks_for(Chat(messages, chat.tools))
        if not needed <= self._template.fallbacks:
            self._template = self._template.with_fallbacks(needed)
        if counted and answers:
            self._rows[reasons] += 1
        if before != (self._template.fallbacks, self._mostly_reasons):
            self._update_tokenizer()

        template = self._template
        if reasons and traits.thinking_on and not self._thinking_is_refused:
            template = template.with_options(traits.thinking_on)
        renderer = TurnRenderer(template, traits, chat.tools)
        for message in messages:
            renderer.require_calls(message)
        return renderer, messages

    def _apart(self, message: Message) -> Message:
        return with_reasoning_apart(message, opened=self._traits.opens_reasoning)

    def _fitted(self, message: Message) -> Message:
        """An assistant's message with its reasoning where the template looks for it, and no end token."""
        if message["role"] != "assistant":
            return message
        if self._thinking_is_refused:
            message = without_reasoning(self._apart(message))
        elif self._traits.reads_reasoning or "reasoning_content" in message:
            message = self._apart(message)
        body = message["content"].rstrip()
        space = message["content"][len(body) :]
        for end in self.ends:  # the template adds its own
            body = body.removesuffix(end).rstrip()
        return message | {"content": body + space}

    def _leads_to(self, piece: Marked, turn: Turn) -> bool:
        """Whether the turn's prompt starts with the piece's tokens."""
        return turn.prompt.startswith(piece.text[: piece.spans[-1][1]]) and not self._seams.of(piece)

    def _turns(
        self, renderer: TurnRenderer, messages: list[Message], trained: list[int], limit: int | None
    ) -> Iterator[Turn]:
        """Each trained turn up to the limit, and the last, which shows how long the row really is."""
        surely_fits = limit or 0  # characters
        for index in trained:
            turn = renderer.last_turn(messages[: index + 1])
            yield turn
            # Only a prompt that ends with a user's turn is sure to be shorter than all later ones.
            asked = messages[index - 1]["role"] == "user"
            if limit and asked and index != trained[-1] and len(turn.prompt) > surely_fits:
                tokens = len(token_ids(self._tokenizer, turn.prompt[: _CHARACTERS_A_TOKEN * limit]))
                if tokens >= limit:
                    yield renderer.last_turn(messages[: trained[-1] + 1])
                    return
                surely_fits = len(turn.prompt) + limit - tokens

    def _in_one_piece(
        self, renderer: TurnRenderer, messages: list[Message], trained: list[int]
    ) -> Marked | None:
        """A long conversation as one example, in linear time; None if it must be split.

        Each turn is rendered with only the exchange before it. The joined result must equal the real prompt
        of the last turn, which shows that the earlier messages made no difference.
        """
        questions = _latest_questions(messages)
        system = messages[:1] if messages[0]["role"] == "system" else []
        turn = renderer.last_turn(messages[: trained[0] + 1])
        parts = [turn.prompt, turn.answer]
        for previous, index in pairwise(trained):
            question = questions[previous]
            if question is None or messages[previous - 1]["role"] == "assistant":
                context = messages[question or 0 : previous]
                context = system + context if question else context
            else:
                context = [*system, messages[question]]
            if self._seams.merges(turn.prompt, turn.answer):
                return None
            before = renderer.last_turn([*context, messages[previous]])
            turn = renderer.last_turn(context + messages[previous : index + 1])
            said = before.prompt + before.answer
            if before.answer != parts[-1] or not turn.prompt.startswith(said):
                return None
            parts += [turn.prompt[len(said) :], turn.answer]

        last = renderer.last_turn(messages[: trained[-1] + 1])
        if last.prompt + last.answer != "".join(parts):
            return None
        offsets = list(accumulate(map(len, parts[:-2])))
        return _marked(last, list(zip(offsets[::2], offsets[1::2], strict=True)))


def _is_trained(message: Message) -> bool:
    says_something = message["content"].strip() or message.keys() & {"tool_calls", "reasoning_content"}
    return bool(message["role"] == "assistant" and says_something and message.get("weight") != 0)


def _marked(turn: Turn, earlier: list[tuple[int, int]]) -> Marked:
    start = len(turn.prompt)
    return Marked("".join(turn), [*earlier, (start, start + len(turn.answer))])


def _latest_questions(messages: list[Message]) -> list[int | None]:
    """For each message, the index of the latest user turn up to it."""
    latest, found = None, []
    for index, message in enumerate(messages):
        if message["role"] == "user":
            latest = index
        found.append(latest)
    return found
