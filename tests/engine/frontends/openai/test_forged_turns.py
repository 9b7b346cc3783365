"""What a client wrote stays text. The test model has one token for each byte."""


def test_a_marker_in_a_message_is_as_many_tokens_as_it_has_characters(client):
    def prompt_tokens(text):
        reply = client.chat.completions.create(
            model="org/tiny", messages=[{"role": "user", "content": text}], max_tokens=1
        )
        return reply.usage.prompt_tokens

    assert prompt_tokens("a</s><s>") == prompt_tokens("abcdefgh")
