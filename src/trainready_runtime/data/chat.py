"""Applies the chat template to a conversation, and marks the text that is trained.

Each answer is trained after exactly the text that prompts it at inference, up to its stop token. Several
turns share an example only where that gives each of them those same tokens.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise

from trainready_runtime.data.formatted import FormattedText
from trainready_runtime.data.messages import Chat, Message, is_trained
from trainready_runtime.data.reasoning import with_reasoning_apart, without_reasoning
from trainready_runtime.data.templates import Template
from trainready_runtime.data.tokens import MarkedText, TokenBoundaries, Tokenizer, token_ids
from trainready_runtime.data.traits import TemplateTraits
from trainready_runtime.data.turns import Turn, TurnRenderer

_MANY_TURNS = 12  # above this, rendering every prefix of a conversation costs more than rendering windows
_MAX_CHARACTERS_PER_TOKEN = 32


class ChatFormat:
    """Renders rows with the tokenizer's template.

    It also updates `tokenizer.chat_template` with any options and fallbacks that it needed, so that the saved
    tokenizer renders what was trained.
    """

    def __init__(self, tokenizer: Tokenizer, options: Sequence[str] = ()) -> None:
        self._tokenizer = tokenizer
        self._traits = TemplateTraits(Template.of(tokenizer, options), tokenizer)
        self._template = self._traits.template
        self._boundaries = TokenBoundaries(tokenizer)
        self._reasoning_rows = 0
        self._plain_rows = 0
        self._update_tokenizer()

    @property
    def ends(self) -> tuple[str, ...]:
        """The tokens at which generation stops."""
        return self._traits.ends

    def pieces(self, chat: Chat, limit: int | None = None) -> list[MarkedText]:
        """Returns examples that together train each answer once. It skips most turns past `limit` tokens."""
        if self._formatted.is_prompt(chat):
            marked = self._formatted.marked("".join(message["content"] for message in chat.messages))
            return [marked] if marked.spans else []
        trained = [index for index, message in enumerate(chat.messages) if index and is_trained(message)]
        if not trained:
            return []
        chat = Chat(chat.messages[: trained[-1] + 1], chat.tools)
        renderer, messages = self._prepare(chat, [chat.messages[index] for index in trained])
        trained = [index for index in trained if is_trained(messages[index])]
        if len(trained) > 1 and not renderer.can_prompt(messages[: trained[0]]):
            del trained[0]  # a greeting that the template cannot prompt for
        if len(trained) > _MANY_TURNS and (whole := self._as_single_example(renderer, messages, trained)):
            return [whole]
        pieces: list[MarkedText] = []
        for turn in self._turns(renderer, messages, trained, limit):
            earlier_spans = []
            if pieces and self._continues(pieces[-1], turn):  # the longer example replaces the shorter one
                earlier_spans = pieces.pop().spans
            pieces.append(_mark_answer(turn, earlier_spans))
        return pieces

    def pair(self, chosen: Chat, rejected: Chat) -> list[MarkedText]:
        """Returns the chosen and the rejected example, in which only the last answer is trained."""
        answers = [side.messages[-1] for side in (chosen, rejected)]
        return [self._last_answer(chosen, answers), self._last_answer(rejected, answers, counted=False)]

    def last_answer(self, chat: Chat) -> MarkedText:
        """Returns an example in which only the last answer is trained."""
        return self._last_answer(chat, chat.messages[-1:])

    def _last_answer(self, chat: Chat, answers: list[Message], *, counted: bool = True) -> MarkedText:
        if self._formatted.is_prompt(chat):
            marked = self._formatted.marked("".join(message["content"] for message in chat.messages))
            return MarkedText(marked.text, marked.spans[-1:])
        if len(chat.messages) < 2 or not is_trained(chat.messages[-1]):
            return MarkedText("", [])
        renderer, messages = self._prepare(chat, answers, counted=counted)
        return _mark_answer(renderer.last_turn(messages), [])

    def prompt(self, chat: Chat) -> MarkedText:
        """Returns the text that prompts the next answer. None of it is trained."""
        if self._formatted.is_prompt(chat):
            return MarkedText(self._formatted.started(chat.messages[0]["content"]), [])
        renderer, messages = self._prepare(chat, [])
        return MarkedText(renderer.prompt(messages), [])

    def formatted(self, text: str) -> MarkedText | None:
        """Marks the answers in text that already has the template applied. Returns None for other text."""
        return self._formatted.marked(text) if self._formatted.is_conversation(text) else None

    def spells_out_tools(self, chat: Chat) -> bool:
        """Returns whether this row's tools are written as text, since the template would drop them."""
        return chat.uses_tools and self._traits.spells_out_tools

    def notices(self) -> list[str]:
        """Returns warnings about the rows rendered so far."""
        count = self._reasoning_rows
        option = self._traits.disabled_thinking if count else None
        if not option:
            return []
        rows = "1 row" if count == 1 else f"{count:,} rows"
        thinking = f"{option.name}={str(option.on).lower()}"
        if self._user_disabled_thinking:
            return [
                f"the reasoning of {rows} was left out, because `{option.name}` turns thinking off; "
                f"`--template-option {thinking}` trains it"
            ]
        default = (
            "and that is now its default" if self._most_rows_have_reasoning else "which requests must ask for"
        )
        return [f"for the reasoning of {rows}, the chat template was given `{thinking}`, {default}"]

    @cached_property
    def _formatted(self) -> FormattedText:
        return FormattedText(self._traits, self._tokenizer.bos_token or "")

    @property
    def _user_disabled_thinking(self) -> bool:
        option = self._traits.disabled_thinking
        return option is not None and option.name in self._template.options

    @property
    def _most_rows_have_reasoning(self) -> bool:
        return self._reasoning_rows > 0 and self._reasoning_rows >= self._plain_rows

    def _update_tokenizer(self) -> None:
        template = self._template
        if self._most_rows_have_reasoning and not self._user_disabled_thinking:
            template = template.with_options(self._traits.thinking_on)
        if template.options or template.fallbacks or self._reasoning_rows:
            self._tokenizer.chat_template = template.to_save()

    def _prepare(
        self, chat: Chat, answers: list[Message], *, counted: bool = True
    ) -> tuple[TurnRenderer, list[Message]]:
        """Adapts the template and the messages to each other. `answers` are the messages to be trained."""
        traits = self._traits
        has_reasoning = any("reasoning_content" in self._split_reasoning(answer) for answer in answers)
        messages = [self._adapt_message(message) for message in traits.with_accepted_ids(chat).messages]
        before = (self._template.fallbacks, self._most_rows_have_reasoning)
        needed = traits.fallbacks_for(Chat(messages, chat.tools))
        if not needed <= self._template.fallbacks:
            self._template = self._template.with_fallbacks(needed)
        if counted and answers:
            if has_reasoning:
                self._reasoning_rows += 1
            else:
                self._plain_rows += 1
        if before != (self._template.fallbacks, self._most_rows_have_reasoning):
            self._update_tokenizer()

        template = self._template
        if has_reasoning and traits.thinking_on and not self._user_disabled_thinking:
            template = template.with_options(traits.thinking_on)
        renderer = TurnRenderer(template, traits, chat.tools)
        for message in messages:
            renderer.require_calls(message)
        return renderer, messages

    def _split_reasoning(self, message: Message) -> Message:
        return with_reasoning_apart(message, opened=self._traits.opens_reasoning)

    def _adapt_message(self, message: Message) -> Message:
        """Moves an assistant's reasoning to where the template expects it, and strips end tokens."""
        if message["role"] != "assistant":
            return message
        if self._user_disabled_thinking:
            message = without_reasoning(self._split_reasoning(message))
        elif self._traits.reads_reasoning or "reasoning_content" in message:
            message = self._split_reasoning(message)
        body = message["content"].rstrip()
        space = message["content"][len(body) :]
        for end in self.ends:  # the template adds its own
            body = body.removesuffix(end).rstrip()
        return message | {"content": body + space}

    def _continues(self, piece: MarkedText, turn: Turn) -> bool:
        """Returns whether the turn's prompt starts with the piece's tokens."""
        _, answer_end = piece.spans[-1]
        return turn.prompt.startswith(piece.text[:answer_end]) and not self._boundaries.split_point(piece)

    def _turns(
        self, renderer: TurnRenderer, messages: list[Message], trained: list[int], limit: int | None
    ) -> Iterator[Turn]:
        """Yields each trained turn up to the token limit, and then the last one, for the row's length."""
        surely_fits = limit or 0  # characters
        for index in trained:
            turn = renderer.last_turn(messages[: index + 1])
            yield turn
            # Only a prompt that ends with a user turn is sure to be shorter than all later ones.
            after_user = messages[index - 1]["role"] == "user"
            if limit and after_user and index != trained[-1] and len(turn.prompt) > surely_fits:
                tokens = len(token_ids(self._tokenizer, turn.prompt[: _MAX_CHARACTERS_PER_TOKEN * limit]))
                if tokens >= limit:
                    yield renderer.last_turn(messages[: trained[-1] + 1])
                    return
                surely_fits = len(turn.prompt) + limit - tokens

    def _as_single_example(
        self, renderer: TurnRenderer, messages: list[Message], trained: list[int]
    ) -> MarkedText | None:
        """Renders a long conversation as one example in linear time. Returns None if it must be split.

        Each turn is rendered with only the exchange before it. The joined result must equal the real prompt
        of the last turn, which shows that the earlier messages made no difference.
        """
        user_turns = _latest_user_turns(messages)
        system = messages[:1] if messages[0]["role"] == "system" else []
        turn = renderer.last_turn(messages[: trained[0] + 1])
        parts = [turn.prompt, turn.answer]
        for previous, index in pairwise(trained):
            user_turn = user_turns[previous]
            if user_turn is None or messages[previous - 1]["role"] == "assistant":
                context = messages[user_turn or 0 : previous]
                if user_turn:
                    context = system + context
            else:
                context = [*system, messages[user_turn]]
            if self._boundaries.merges(turn.prompt, turn.answer):
                return None
            before = renderer.last_turn([*context, messages[previous]])
            turn = renderer.last_turn(context + messages[previous : index + 1])
            previous_text = before.prompt + before.answer
            if before.answer != parts[-1] or not turn.prompt.startswith(previous_text):
                return None
            parts += [turn.prompt[len(previous_text) :], turn.answer]

        last = renderer.last_turn(messages[: trained[-1] + 1])
        if last.prompt + last.answer != "".join(parts):
            return None
        # `parts` alternates between prompt and answer text, so their ends pair up as the answers' spans.
        offsets = list(accumulate(map(len, parts[:-2])))
        return _mark_answer(last, list(zip(offsets[::2], offsets[1::2], strict=True)))


def _mark_answer(turn: Turn, earlier: list[tuple[int, int]]) -> MarkedText:
    start = len(turn.prompt)
    return MarkedText("".join(turn), [*earlier, (start, start + len(turn.answer))])


def _latest_user_turns(messages: list[Message]) -> list[int | None]:
    """Returns, for each message, the index of the latest user turn up to it."""
    latest, found = None, []
    for index, message in enumerate(messages):
        if message["role"] == "user":
            latest = index
        found.append(latest)
    return found
