"""Which of a session's inputs make up its task. A request to go on after a provider error does not."""

import re
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from .keys import compute_task_key, join_prompts
from .placeholders import erase_placeholders
from .project import list_project_keys
from .run import Command, Prompt, Run, Turn
from .user_inputs import list_user_inputs

_RETRY_PHRASE = (
    r"continue|resume|proceed|retry|try|again|once more|go on|go ahead|go|keep going|carry on"
    r"|继续|繼續|接着|接著|重试|重試|再试|再試|再来|重来"
)
_FILLER = (
    r"please|pls|ok|okay|now|just|and|it|that|the task|your work|working|thanks"
    r"|(?:from )?where you (?:left off|stopped)"
    r"|请|請|你|好的|好|吧|啊|呀|一下|一次|试|下|做|来|执行|完成|刚才的|之前的|任务|工作|谢谢"
)
_RETRY_WORD = re.compile(rf"({_RETRY_PHRASE})|{_FILLER}|\W")
_GOAL = re.compile(r"/goal\s+(?!(?:pause|resume|clear)$)(?:edit\s+)?(.+)", re.DOTALL)


def mark_retries(prompts: Sequence[Prompt], turns: Mapping[int, Turn]) -> tuple[Prompt, ...]:
    """Return `prompts` with `retry` set on each that only resumes one of `turns` after an error."""
    marked, pending_texts, previous_turn = [], set[str](), None
    for prompt in prompts:
        text = join_prompts([prompt.text])
        is_retry = _follows_error(prompt.turn, turns) and not prompt.steering
        is_retry = is_retry and (text in pending_texts or (not prompt.attachments and _is_retry_request(text)))
        if not is_retry:
            pending_texts = pending_texts | {text} if prompt.turn == previous_turn else {text}
            previous_turn = prompt.turn
        marked.append(replace(prompt, retry=is_retry))
    return tuple(marked)


def drop_retry_commands(commands: Sequence[Command], turns: Mapping[int, Turn]) -> tuple[Command, ...]:
    """Return `commands` without those that only resume a goal after an error in one of `turns`."""
    return tuple(
        command for command in commands if command.text != "/goal resume" or not _follows_error(command.turn, turns)
    )


def _follows_error(turn_number: int, turns: Mapping[int, Turn]) -> bool:
    previous = turns.get(turn_number - 1)
    return previous is not None and previous.reason == "error"


def _is_retry_request(text: str) -> bool:
    text = " ".join(text.casefold().split())
    return not _RETRY_WORD.sub("", text) and any(_RETRY_WORD.findall(text))


def build_prompt_text(prompts: Sequence[Prompt], commands: Sequence[Command]) -> str:
    """Return what the user asked for: `prompts` without retries, or else the objectives of the goals in `commands`."""
    texts = [prompt.text for prompt in prompts if prompt.text.strip() and not prompt.retry]
    return join_prompts(texts or [match[1] for command in commands if (match := _GOAL.fullmatch(command.text))])


def get_task_identity(run: Run) -> str:
    """Return the text that identifies the task of `run` in a project, without commands after the last turn."""
    last_turn = run.turns[-1].number if run.turns else 0
    if not (commands := [command for command in run.commands if command.turn <= last_turn]):
        return run.prompt
    inputs = list_user_inputs(run.prompts, commands)
    return join_prompts([prompt.text for prompt in inputs if prompt.text.strip() and not prompt.retry])


def compute_prompt_key(run: Run) -> str:
    """Return the task key of `run` in the first project that has its prompts. It depends on no masked secret."""
    return compute_task_key(erase_placeholders(get_task_identity(run)) or run.session.id)


def list_prompt_keys(run: Run) -> tuple[str, ...]:
    """Return the prompt key of `run`, then the key that releases up to 0.6 gave it, if that differs.

    Return none unless `run` has a project and its task key derives from its prompts, which a moved run's does not.
    """
    if not run.project:
        return ()
    prompt_key = compute_prompt_key(run)
    if run.task_key != prompt_key and run.task_key not in list_project_keys(prompt_key, run.project):
        return ()
    text = join_prompts([prompt.text for prompt in run.prompts if prompt.text.strip()])
    return tuple(dict.fromkeys((prompt_key, compute_task_key(erase_placeholders(text) or run.session.id))))
