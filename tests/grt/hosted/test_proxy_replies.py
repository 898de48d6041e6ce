"""The order of a stream's events, whatever the order in which its choices get their tokens."""

import openai
from aiohttp import web
from aiohttp.test_utils import TestServer

from grt.hosted.proxy.replies import Label, StreamedReply, TokenUsage


async def test_openais_client_follows_choices_that_start_out_of_order():
    async def answer(request):
        reply = StreamedReply(Label("model", "fingerprint"), True, request, include_usage=False)
        for index in (2, 0, 3, 1):
            await reply.add(index, f"answer {index}", "stop")
        return await reply.finish(TokenUsage())

    app = web.Application()
    app.router.add_post("/chat/completions", answer)
    async with (
        TestServer(app) as server,
        openai.AsyncOpenAI(base_url=str(server.make_url("")), api_key="unused", max_retries=0) as api,
        api.chat.completions.stream(model="any", messages=[], n=4) as stream,
    ):
        whole = await stream.get_final_completion()
    said = [(choice.message.role, choice.message.content) for choice in whole.choices]
    assert said == [("assistant", f"answer {index}") for index in range(4)]
