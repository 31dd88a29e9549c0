import pytest

from router.gateway.errors import ApiError
from router.gateway.template import ChatTemplate

MESSAGES = [{"role": "user", "content": "<é>"}, {"role": "assistant", "content": "b"}]


def render(source):
    return ChatTemplate(source, "<s>", "</s>").render(MESSAGES)


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("{{ bos_token }}{{ eos_token }}{{ add_generation_prompt }}{{ tools is none }}", "<s></s>TrueTrue"),
        ("  {% for m in messages %}\n{{ m.content }}\n  {% break %}\n{% endfor %}\n", "<é>\n"),
        ("{{ messages[0] | tojson }}", '{"role": "user", "content": "<é>"}'),
        ("{% generation %}{{ messages[1].content }}{% endgeneration %}", "b"),
        ("{{ strftime_now('%Y') | length }}", "4"),
    ],
)
def test_renders_with_the_conventions_of_transformers(source, text):
    assert render(source) == text


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "no chat template"),
        ("{% if %}", "does not compile"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages[0].content + 1 }}", "concatenate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
    ],
)
def test_a_template_that_fails_is_a_400_with_the_cause(source, cause):
    with pytest.raises(ApiError, match=cause) as raised:
        render(source)
    assert (raised.value.status, raised.value.param) == (400, "messages")
