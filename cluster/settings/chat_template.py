"""Reads the file that `chat_template` names."""

from pathlib import Path

from cluster.errors import SettingsError
from cluster.settings.text_file import read_text_file
from router.gateway.template import ChatTemplate


def read_chat_template(path: Path) -> str:
    source = read_text_file(path.expanduser())
    if "messages" not in source or source.lstrip().startswith(('{"', "{\n", "{\r", "{ ")):
        raise SettingsError(f"chat_template: {path} is not a Jinja template that reads `messages`.")
    if problem := ChatTemplate(source, "", "").problem:
        raise SettingsError(f"chat_template: {path}: {problem}.")
    return source
