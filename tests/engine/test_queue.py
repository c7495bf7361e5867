"""Far more replies than a step takes."""

from support.scripted import scripted_llm


def test_a_step_looks_at_few_of_many_waiting_replies_and_all_end():
    with scripted_llm(lambda prompt: held.append(len(llm.scheduler.generations)) or prompt[17:20]) as llm:
        held, chats = [], [[{"role": "user", "content": f"{number:03}"}] for number in range(150)]
        replies = llm.chat_many(chats)
        replies[100].cancel()
        assert replies[-1].read() == "149" and max(held) <= 32
        assert [reply.read() for reply in replies] == [f"{number:03}" * (number != 100) for number in range(150)]
        unread = llm.chat_many(chats)
    assert [(reply.read(), reply.finish_reason) for reply in unread[-2:]] == [("", "cancelled")] * 2
