"""Answers the requests for a hosted language model. Each choice of a request is one request to the TEE."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from client_tee.protocol.party_messages import Conversations
from grt.errors import Error, InputError
from grt.hosted.client import HostedClient
from grt.hosted.errors import HostBusy
from grt.hosted.proxy.answer_text import AnswerText
from grt.hosted.proxy.bodies import ChatBody, CompletionBody
from grt.hosted.proxy.errors import invalid
from grt.hosted.proxy.replies import CompletionReply, TokenUsage
from grt.language.tokeniser import PromptTooLong, Tokeniser
from grt.sealed.sampling import Sampling


class _Choice(NamedTuple):
    number: int
    prompt: Sequence[int]
    sampling: Sampling


class Completer:
    def __init__(self, client: HostedClient, conversations: Conversations, pad: int) -> None:
        if not client.tokeniser:
            raise InputError("the hosted model has no tokeniser; ask its owner to seal it again with one")
        self._client = client
        self._conversations = conversations
        self._pad = pad
        self._tokeniser = Tokeniser.unpack(client.tokeniser)

    async def complete(self, body: ChatBody | CompletionBody, reply: CompletionReply) -> TokenUsage:
        """Gives `reply` the text of every choice. If one fails, the others are cancelled."""
        samplings = body.samplings()
        prompts = await asyncio.to_thread(self._prompts, body)
        pairs = ((prompt, sampling) for prompt in prompts for sampling in samplings)
        waiting = deque(_Choice(number, *pair) for number, pair in enumerate(pairs))
        usage = TokenUsage(prompt_tokens=sum(map(len, prompts)))
        workers, answered = min(len(waiting), self._conversations.slots), 0

        async def work() -> None:
            nonlocal workers, answered
            while waiting:
                choice, answered_before = waiting.popleft(), answered
                try:
                    await self._answer(choice, body, reply, usage)
                    answered += 1
                except HostBusy:  # The host may allow a user fewer requests at once than the model has slots.
                    waiting.appendleft(choice)
                    if workers > 1:
                        break
                    if answered == answered_before:  # So it was not the other choices that crowded it out.
                        raise
            workers -= 1

        try:
            async with asyncio.TaskGroup() as tasks:
                for _ in range(workers):
                    tasks.create_task(work())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return usage

    def _prompts(self, body: ChatBody | CompletionBody) -> list[list[int]]:
        param = "messages" if isinstance(body, ChatBody) else "prompt"
        tokeniser, context = self._tokeniser, self._conversations.context
        try:
            if isinstance(body, ChatBody):
                return [self._checked(tokeniser.encode_messages(body.conversation(), context), param)]
            prompts = (
                tokeniser.encode(each, chat=False, context=context) if isinstance(each, str) else each
                for each in body.prompts()
            )
            return [self._checked(prompt, param) for prompt in prompts]
        except PromptTooLong as error:
            raise invalid(param, str(error), "context_length_exceeded") from None
        except InputError as error:
            raise invalid(param, str(error)) from None

    def _checked(self, prompt: list[int], param: str) -> list[int]:
        context, words = self._conversations.context, self._conversations.words
        if not prompt:
            raise invalid(param, "the prompt is empty; give the model something to continue")
        if len(prompt) >= context:
            message = (
                f"the model's maximum context length is {context} tokens, and the prompt's {len(prompt)} "
                "leave no room for an answer; shorten it, or have the model sealed with a larger --context"
            )
            raise invalid(param, message, "context_length_exceeded")
        if min(prompt) < 0 or max(prompt) >= words:
            raise invalid(param, f"the model's tokens are 0 to {words - 1}; send the prompt as text")
        return prompt

    async def _answer(
        self, choice: _Choice, body: ChatBody | CompletionBody, reply: CompletionReply, usage: TokenUsage
    ) -> None:
        follows = () if isinstance(body, ChatBody) else choice.prompt
        text = AnswerText(self._tokeniser, self._conversations.end_tokens, body.stops(), follows)
        most, cache_key = body.max_tokens or self._conversations.context, body.prompt_cache_key or body.user
        async with self._client.generate(
            choice.prompt, most, choice.sampling, cache_key, self._pad
        ) as answer:
            try:
                async for tokens in answer:
                    await reply.add(choice.number, text.add(tokens))
                    if text.stopped:
                        break
                # The reply waits for this, or the time of the user's next request would undo the padding.
                await answer.stop()
            except (asyncio.CancelledError, ConnectionError):
                if self._pad > 1:  # A client may hang up because of what it has read.
                    with contextlib.suppress(Error):
                        await answer.stop()
                raise
        rest = text.finish()
        await reply.add(choice.number, rest, "stop" if text.stopped or answer.ending == "stop" else "length")
        usage.completion_tokens += text.tokens
        if choice.number % body.n == 0:  # A prompt counts once, however many choices it has.
            usage.cached_tokens += answer.cached_tokens
