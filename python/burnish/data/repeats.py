"""Finds a prompt that its answers repeat, so that it is used once."""

import re

from burnish.data.messages import Message, ends_in_answer, is_system, outline, text_of
from burnish.data.rows import RowError

# How a prompt calls for its answer, as in "Answer:", "[/INST]" or "<|im_start|>assistant".
_ASKS_FOR_ANSWER = re.compile(r"(:|\[/INST\]|[|\uff5c]>\w*|_turn>\w*)\Z")
_TRAILING_THINK_TAGS = re.compile(r"(\s*</?think>)+\Z")
_ADVICE = "Leave only the answers there, or remove the prompt."


def split_chat(prompt: list[Message], answer: list[Message]) -> tuple[list[Message], list[Message]]:
    """The prompt and the answer, with any messages that both have only in the prompt.

    Either may have a system message that the other lacks, and the answer may have earlier turns.
    """
    own, other = is_system(prompt[0]), is_system(answer[0])
    asked, chat = prompt[own:], answer[other:]
    lead = next((at for at, message in enumerate(chat) if message["role"] == "assistant"), len(chat))
    questions = outline([message for message in chat[:lead] if message["role"] == "user"])
    is_started = ends_in_answer(prompt)
    if not (other or questions):
        started = text_of(prompt[-1]).strip() if is_started and not lead else ""
        if started and re.match(rf"\s*{re.escape(started)}(?!(?<=\w)\w)\s*\S", text_of(chat[0])):
            raise RowError(f"has an answer that repeats the prompt's started answer. {_ADVICE}")
        if not (asked and outline(chat[:-1][: len(asked)]) == outline(asked)):
            return prompt, answer
    if own and other and outline(prompt[:1]) != outline(answer[:1]):
        raise RowError("has one system message in its prompt and another in its answer. Remove one.")
    system = prompt[:own] or answer[:other]
    if not asked and chat[lead:]:
        return (system + chat[:lead], chat[lead:]) if other else (prompt, answer)
    wanted, found = outline(asked), outline(chat)
    for start in range(len(chat) - len(asked) + 1) if asked else ():
        end = start + len(asked)
        if found[start:end] == wanted and end < len(chat):
            return system + chat[:start] + asked, chat[end:]
        if is_started and found[start : end - 1] == wanted[:-1] and found[end - 1][0] == "assistant":
            started, text = text_of(asked[-1]), text_of(chat[end - 1])
            started = started if text.startswith(started) else started.rstrip()
            if text.startswith(started):
                rest = [chat[end - 1] | {"content": text[len(started) :]}, *chat[end:]]
                return [*system, *chat[:start], *asked[:-1], asked[-1] | {"content": started}], rest
    # After a finished answer, a new question is the chat going on.
    if prompt[-1]["role"] == "assistant" and not other and questions and questions[0] not in wanted:
        return prompt, answer
    raise RowError(f"has an answer that begins with a prompt of its own, unlike the row's prompt. {_ADVICE}")


def split_text(prompt: str, answers: list[str], bos: str) -> tuple[str, list[str]]:
    """The prompt and the answers, without the prompt if each of them begins with it.

    The two may differ at the prompt's ends, in spaces, the BOS token and think tags. A completion may rightly
    echo its prompt, so it is a repeat only if the prompt calls for an answer. Both sides of a pair are also
    one if they have the prompt exactly, or it has several words.
    """
    body = prompt.lstrip().removeprefix(bos).strip()
    body = body[:-40] + _TRAILING_THINK_TAGS.sub("", body[-40:])
    texts = [answer.lstrip().removeprefix(bos).lstrip() for answer in answers]
    if not body or not all(text.startswith(body) for text in texts):
        return prompt, answers
    is_pair, rests = len(answers) > 1, [text[len(body) :] for text in texts]
    if is_pair and all(answer.startswith(prompt) for answer in answers):
        return prompt, [answer[len(prompt) :] for answer in answers]
    is_repeat = _ASKS_FOR_ANSWER.search(body[-40:]) or (is_pair and len(body.split()) > 1)
    if not (is_repeat and all(map(str.strip, rests))):
        return prompt, answers
    ending = prompt.partition(body)[2]
    ending = ending if all(rest.startswith(ending) for rest in rests) else ""
    return answers[0].removesuffix(rests[0]) + ending, [rest[len(ending) :] for rest in rests]
