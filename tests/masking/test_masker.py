import json
import re
from urllib.parse import quote

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_lab_sidecar.masking.masker import Masker
from agent_lab_sidecar.masking.secret_patterns import _SECRET_PATTERNS, select_candidate_patterns
from agent_lab_sidecar.masking.variables import get_environment_secrets
from agent_lab_sidecar.records.placeholders import PLACEHOLDER, has_placeholder
from tests.support.logs import LogBuilder

# Concatenated at run time, so that secret scanners do not flag this file.
BODY = "a1B2c3D4e5F6g7H8i9J0" * 2
PEM = "-----BEGIN RSA PRIVATE" + f" KEY-----\n{BODY}\n{BODY}\nAb==\n-----END RSA PRIVATE KEY-----"
PREFIXES = ["sk-", "sk-ant-api03-", "sk_live_", "ghp_", "github_pat_", "glpat-", "xoxb-1", "hf_", "npm_", "AIza"]
PREFIXES += ["whsec_"]
TOKENS = [*(prefix + BODY for prefix in PREFIXES), "AKIA" + BODY[:16].upper(), f"eyJ{BODY}.eyJ{BODY}.{BODY}", PEM]
SECRETS_IN_CONTEXT = [
    f"postgres://app:{BODY}@db/x",
    f"https://x.test/v1?key={BODY}&a=1",
    f"Authorization: Bearer {BODY}",
    f"Authorization: Basic {BODY}",
    f"AWS_SECRET_ACCESS_KEY={BODY}",
    f'{{"apiKey": "{BODY}"}}',
    f"password = '{BODY}'",
    f"1: -----BEGIN PRIVATE KEY-----\n2: {BODY}\n3: {BODY}",
]


def unmask_text(masker, text):
    secrets = masker.find_secrets(PLACEHOLDER.findall(text))
    return PLACEHOLDER.sub(lambda match: secrets.get(match[0], match[0]), text)


@pytest.mark.parametrize("secret", TOKENS + SECRETS_IN_CONTEXT)
@pytest.mark.parametrize("wrap", [str, "x={} y".format, "\x1b[32m{}".format, lambda text: json.dumps("a\n" + text)])
def test_common_secret_formats_are_masked_in_any_context(secret, wrap):
    masker, text = Masker(), wrap(secret)
    masked = masker.mask(text)
    assert BODY[:12].lower() not in masked.lower()
    assert has_placeholder(masked)
    assert masker.mask_all([{"a": [text]}]) == [{"a": [masked]}]
    assert unmask_text(masker, masked) == text


@pytest.mark.parametrize(
    "code",
    [
        "task-0123456789abcdef0123 disk-usage-report-2024 .sk-fading-circle-container",
        "token = self.tokenizer.next_token_from_stream()",
        "api_key = os.environ['DEEPSEEK_API_KEY']; secret = load_secret_from_vault_v2",
        "password: ${DATABASE_PASSWORD_FOR_TESTS}\napi_key: your-api-key-goes-here",
        "postgres://postgres:postgres@localhost https://user:${TOKEN1234}@host http://localhost:8080/a@b",
        "Authorization: Bearer YOUR_ACCESS_TOKEN_HERE",
        "https://user:password@host/?token=your-access-token-here --token $DEPLOY_TOKEN_2024_A1B2C3",
        'if line == "-----BEGIN PRIVATE KEY-----":\n    inside = True',
        "commit 9fceb02d0ae598e95dc970b74767f19372d61af8 hf_hub_download npm_config_cache",
    ],
)
def test_ordinary_code_is_not_masked(code):
    assert Masker().mask(code) == code


def test_value_of_a_secret_dict_key_is_masked():
    assert has_placeholder(Masker().mask_all([{"api_key": BODY}])[0]["api_key"])


def test_placeholders_are_stable_and_distinct():
    assert Masker(["hunter2hunter2"], key=None).mask("hunter2hunter2") == "[secret:945dcf0c5bdf]"
    assert Masker([TOKENS[0]]).mask(TOKENS[0]) == Masker().mask(TOKENS[0]) != Masker().mask(TOKENS[1])


def test_only_placeholders_of_known_secrets_are_resolved():
    masked = Masker(["hunter2hunter2"]).mask(f"hunter2hunter2 {TOKENS[0]}")
    assert unmask_text(Masker(["hunter2hunter2"]), masked) == f"hunter2hunter2 {Masker().mask(TOKENS[0])}"


def test_known_secret_is_masked_when_escaped():
    secret = 'pa"ss/wörd 1'
    masked = Masker([secret]).mask_all([secret, quote(secret, safe=""), json.dumps(secret, ensure_ascii=False)])
    assert all(map(has_placeholder, masked))


@given(
    st.lists(
        st.sampled_from([*TOKENS, *SECRETS_IN_CONTEXT, "secret:9", " ", "\\", '"']) | st.text(max_size=3), max_size=6
    )
)
def test_masking_is_idempotent_reversible_and_the_same_in_batches(fragments):
    masker, text = Masker(["secret:9"]), "".join(fragments)
    masked = masker.mask(text)
    assert masker.mask(masked) == masked
    assert unmask_text(masker, masked) == text
    assert masker.mask_all([text]) == [masked]


@pytest.mark.parametrize(
    "pattern", [re.compile(pattern, re.ASCII) for _, pattern in _SECRET_PATTERNS], ids=range(len(_SECRET_PATTERNS))
)
def test_prefilter_matches_every_text_that_its_pattern_matches(pattern):
    prefixes = [
        *PREFIXES,
        "xai-",
        "pypi-AgE",
        "gsk_",
        "rk_test_",
        "LTAI",
        "ASIA",
        "--password ",
        "Bearer ",
        "://:",
        "://a:",
    ]
    prefixes += [
        f"{name}{separator}"
        for name in ("?KEY", "&Api-Key", "?apikey", "TOKEN", "Secret")
        for separator in ("=", '" : "')
    ]
    prefixes += [f"AUTHORIZATION{separator}{scheme} " for separator in (":", "\\': '") for scheme in ("Basic", "token")]
    values = [BODY, BODY[:16].upper(), "onlyletters" * 4, "abcdefghijk.lmnop-123456", "a/b+c~d_e" * 2 + "7ABC/x"]
    texts = [
        *TOKENS,
        "[secret:0123456789ab]",
        *(f"é {prefix}{value}{suffix}" for prefix in prefixes for value in values for suffix in ("", "@host")),
    ]
    matching_texts = list(filter(pattern.search, texts))
    assert matching_texts
    for text in matching_texts:
        assert pattern in select_candidate_patterns(text.encode())
        assert pattern in select_candidate_patterns(json.dumps(text, ensure_ascii=False).encode())


def test_environment_secrets_exclude_ordinary_variables():
    ordinary = {
        "TOKENIZERS_PARALLELISM": "disabled-1",
        "USE_TOKEN": "true",
        "MAX_TOKENS": "10000000",
        "SSH_KEY": "/home/me/.ssh/id_ed25519",
        "API_KEY_FILE": "keys/deepseek.txt",
        "SIGNING_KEY": r"C:\keys\one.pem",
        "PWD": "somewhere/else",
        "GIT_AUTHOR_NAME": "Some Body",
        "DB_PASSWORD": "postgres",
    }
    secret = {"DEEPSEEK_API_KEY": "abc123def456 ", "gh_token": "t0ken-t0ken", "DB_URL": "pg://me:pa55-word@db/x"}
    assert get_environment_secrets(ordinary | secret) == ["abc123def456", "pa55-word", "t0ken-t0ken"]


@pytest.mark.parametrize("secret", [TOKENS[0], "correct-horse-9"])
def test_no_secret_reaches_the_store_or_an_export(cli, home, tmp_path, monkeypatch, secret):
    monkeypatch.setenv("SERVICE_PASSWORD", "correct-horse-9")
    log = LogBuilder(prompt=f"Use {secret}.").add_event(
        "system/message", message={"content": [{"type": "text", "text": secret}]}
    )
    log.add_event("request/header", header={"config": {}, "tools": [{"name": "t", "description": secret}]})
    log.add_call("web_fetch", {"url": f"https://x.test/?k={secret}", secret: [secret]}, secret, child="k")
    log.add_assistant_message([{"type": "reasoning", "text": secret}, {"type": "text", "text": secret}])
    log.add_event("session/title", title=secret).end_turn("error", error={"message": secret})
    log.create_child("k", secret).add_final_reply(secret).write_file(tmp_path / "logs")
    imported = cli("import", log.write_file(tmp_path / "logs"), "--json")
    exported = cli("export", imported.json["runs"][0]["id"]).stdout
    stored = b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file()).decode(errors="replace")
    assert stored.count("[secret:") > 12
    assert secret not in stored + exported + imported.output


@pytest.mark.parametrize(
    ("template", "secret"),
    [
        ("{}", "sk-" + "proj-abc_DEF-ghi_JKL-mno_PQR"),
        ("Authorization: Bearer {}", "abcdefghijklmnopqrstuvwxyz"),
        ("authorization: bearer {}", BODY),
        ('"Authorization": "token {}"', BODY),
        ("https://me:{}@host/", "tigerlily"),
        ("https://host/?a=1&access_token={}", "OnlyLettersInThisOne"),
        ("deploy --api-key {}", BODY),
        ("-----BEGIN RSA PRIVATE" + " KEY-----\n{}\n-----END RSA PRIVATE KEY-----", "MIIEabc"),
    ],
)
def test_non_random_secret_is_masked_by_its_context(template, secret):
    (masked,) = Masker().mask_all([template.format(secret)])
    assert secret not in masked
    assert Masker().mask(masked) == masked


def test_alphabetic_password_is_a_secret():
    assert get_environment_secrets({"DB_PASSWORD": "correcthorse", "APP_SECRET": "ChangeMe"}) == ["correcthorse"]


def test_enumeration_fields_are_exempt_by_json_key_not_attribute_name():
    class Example(msgspec.Struct):
        change_type: str = msgspec.field(name="kind")
        reason: str = msgspec.field(name="detail")

    masked = Masker(["standard"]).mask_all(Example("standard", "standard"))
    assert (masked.change_type, has_placeholder(masked.reason)) == ("standard", True)
