"""Which values of key files are secrets, and where they are found."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_lab_sidecar.common.errors import InvalidInputError
from agent_lab_sidecar.masking.masker import Masker
from agent_lab_sidecar.records.placeholders import PLACEHOLDER, has_placeholder, match_masked_text
from tests.masking.samples import DOTENV, SECRET_VALUES, find_leaks
from tests.suite.helpers import write_files
from tests.support import builders

ALL_VALUES = " ".join(SECRET_VALUES)
KEY_LINE = "MIIEvQIBADANBgkqhkiG9w0BAQEFAASCBKcwggSjAgEAAoIBAQC7"


def create_masker(directory, files):
    return Masker().with_workspaces(str(write_files(directory, files)))


@pytest.mark.parametrize(
    "content",
    [
        DOTENV,
        DOTENV.replace("\n", "\r\n"),
        "\ufeff" + DOTENV.partition("15minutes\n")[2],
        "Settings for staging\n\n" + DOTENV.replace("\n", "  \n\n").rstrip(),
        DOTENV.replace("=", " = "),
        "BROKEN='never closed\n" + DOTENV.replace("'p@ss#w0rd'", '"p@ss#w0rd"'),
    ],
    ids=["lf", "crlf", "bom", "title-and-blank-lines", "spaces", "unclosed-quote"],
)
def test_dotenv_secrets_are_masked_without_their_names(tmp_path, content):
    assert find_leaks(create_masker(tmp_path, {".env": content}).mask(ALL_VALUES)) == []


@pytest.mark.parametrize("path", [".env.local", "api/config/prod.env", ".envrc", "PROD.ENV", "ignored/.env", "../.env"])
def test_key_files_are_found_in_subdirectories_and_ancestors(tmp_path, path):
    masker = create_masker(tmp_path / "project", {".gitignore": "ignored/", path: DOTENV})
    assert find_leaks(masker.mask(ALL_VALUES)) == []


@pytest.mark.parametrize(
    ("path", "content"),
    [
        (".netrc", "machine example.com login me password {}"),
        (".npmrc", "//registry.example.com/:_authToken={}"),
        (".pypirc", "[pypi]\nusername = me\npassword = {}"),
        (".pgpass", "localhost:5432:*:app:{}"),
        (".git-credentials", "https://me:{}@example.com"),
        (".aws/credentials", "[default]\naws_secret_access_key = {}"),
        (".pypirc", "[pypi]\npassword: {}"),
        (".env.yaml", "DB_PASSWORD: {}"),
        (".env.json", '{{"db": {{"password": "{}"}}}}'),
        (".envrc", "export DB_PASSWORD=${{DB_PASSWORD:-{}}}"),
        (".env", "DB_URL=app:{}@tcp(db:3306)/app"),
        (".env", "DBPASS={}"),
        (".env", "CACHE_ENCRYPTION_KEY={}"),
        (".env", "REDIS=cache:6380,password={},ssl=True"),
        (".env", "NEO4J_AUTH=neo4j/{}"),
        ("config/master.key", "{}\n"),
        (".env", 'DB="Server=db;User Id=sa;Password={};Pooling=true"'),
    ],
)
def test_secrets_in_other_key_file_formats_are_masked(tmp_path, path, content):
    masker = create_masker(tmp_path, {path: content.format("marmalade")})
    assert masker.mask("marmalade and toast").endswith("] and toast")


@pytest.mark.parametrize(
    "line",
    [
        "DEBUG=true",
        "STORAGE_KEY=settings",
        "KEY_COLUMN=customer_id",
        "TOKEN_STORAGE=localStorage",
        "TOKEN_ENCODING=cl100k_base",
        "TOKENS_PER_MINUTE=10000000",
        "SESSION_COOKIE=sessionid",
        "GOOGLE_APPLICATION_CREDENTIALS=service-account.json",
        "PRIVATE_KEY=certs/server.key",
        "OPENAI_API_KEY=sk-...",
        "DEFAULT_LLM=claude-3-5-sonnet-20241022",
        "PROFILE_URL=https://example.com:8443/@someone",
        "USE_AUTH=false",
        "NODE_ENV=production",
        "DB_PASSWORD=postgres",
        "API_KEY=your-api-key-here",
        "API_KEY=${OTHER_KEY}",
        "PASSWORD_MIN_LENGTH=12",
        "PASSWORD_HASHER=argon2id",
        "TOKEN_URL=https://login.example.com/oauth2/token",
        "SSH_KEY=~/.ssh/id_ed25519",
        "MODEL=Llama3x70bInstruct2024",
        "GIT_COMMIT=9fceb02d0ae598e95dc970b74767f19372d61af8",
        "DJANGO_SETTINGS_MODULE=config.settings.development",
        "HANDLER=AbstractSingletonProxyFactoryBean",
        "DATABASE_URL=postgres://app@localhost:5432/storefront_development",
    ],
)
def test_ordinary_value_is_not_masked(tmp_path, line):
    assert create_masker(tmp_path, {".env": line}).mask(line) == line


@pytest.mark.parametrize(
    ("line", "secret"),
    [
        ("DB=postgres://app:{}@db/app", "p@ssw0rd99"),
        ("DB=postgres://app:{}@db/app", "ab/cdEf99x"),
        ("HOOK=https://chat.example.com/api/webhooks/123/{}", "aB3-dE_f9Gh-iJ2kL_mN4oP-qR7sT"),
        ("MAILER={}", "3f2b8c1e-9a4d-4e6f-8b7a-1c2d3e4f5a6b"),
        ("STRIPE_KEY={}", "Autumn2021"),
    ],
)
def test_secret_is_masked_completely(tmp_path, line, secret):
    assert PLACEHOLDER.fullmatch(create_masker(tmp_path, {".env": line.format(secret)}).mask(secret))


def test_value_copied_from_the_template_is_not_a_secret(tmp_path):
    template = "SECRET_KEY=dev-secret-key\nDB_PASSWORD={}\n"
    masker = create_masker(tmp_path, {".env.example": template.format(""), ".env": template.format("sunshine2019")})
    assert [has_placeholder(masker.mask(text)) for text in ("dev-secret-key", "sunshine2019")] == [False, True]


@pytest.mark.parametrize("expected", ["-psunshine2019", "sunshine2019!", "mysql -psunshine2019! now"])
def test_expected_text_is_masked_like_the_run_without_knowing_the_secret(expected):
    masked = Masker(["sunshine2019"]).mask("Run mysql -psunshine2019! now.")
    assert Masker().mask_like(expected, masked) in masked
    assert Masker().mask_like(expected.replace("2019", "2020"), masked) not in masked


def test_value_that_is_also_ordinary_text_is_masked_only_after_its_name(tmp_path):
    dotenv = "DB_PASSWORD=storefront\nADMIN_PIN=4711\n"
    masker = create_masker(tmp_path / "storefront", {".env": dotenv})
    assert [has_placeholder(line) for line in masker.mask_all([dotenv])[0].splitlines()] == [True, True]
    ordinary = f"{tmp_path}/storefront has 4711 files"
    assert masker.mask(ordinary) == ordinary


def test_password_that_equals_an_enumeration_value_leaves_the_run_valid(tmp_path):
    run = builders.build_run(builders.build_call("bash", result="completed"))
    masked = create_masker(tmp_path, {".env": "DB_PASSWORD=completed"}).mask_all(run)
    assert (masked.end_reason, has_placeholder(masked.trace[0].result)) == ("completed", True)


def test_template_fifo_and_dependency_are_not_read(tmp_path):
    os.mkfifo(tmp_path / ".env")
    masker = create_masker(tmp_path, {".env.example": DOTENV, "node_modules/a/.env": DOTENV})
    assert masker.mask("sunshine2019") == "sunshine2019"


@pytest.mark.parametrize(
    ("name", "args", "result"),
    [
        ("bash", {"command": "cd api && cat .env"}, DOTENV),
        ("bash", {"command": "grep -rn = ."}, "".join(f"./api/.env:3:{line}\n" for line in DOTENV.splitlines())),
        ("grep", {"pattern": "="}, "api/.env" + "".join(f"\nLine 3: {line}" for line in DOTENV.splitlines())),
        ("read", {"file_path": "/a/proj/.env"}, "".join(f"3: {line}\n" for line in DOTENV.splitlines())),
        ("write", {"file_path": ".env.local", "content": DOTENV}, ""),
        ("bash", {"command": f"cat > .env <<'END'\n{DOTENV}END"}, ""),
    ],
    ids=["cat", "recursive-grep", "grep-tool", "read", "write", "heredoc"],
)
def test_secrets_are_found_in_the_calls_when_the_file_is_missing(name, args, result):
    run = builders.build_run(builders.build_call(name, args, result), final_text=ALL_VALUES)
    assert find_leaks(Masker().with_runs(run).mask_all(run).final_text) == []


def test_source_code_printed_with_a_key_file_is_not_masked():
    source = 'SECRET_KEY=os.environ["SECRET_KEY"]\nconnect(\n    password=settings.password,\n)'
    run = builders.build_run(builders.build_call("bash", {"command": "cat .env settings.py"}, source))
    assert Masker().with_runs(run).mask_all(run) == run


def test_part_of_a_private_key_is_masked(tmp_path):
    write_files(tmp_path, {"tls.pem": "-----BEGIN PRIVATE" + f" KEY-----\n{KEY_LINE}\n-----END PRIVATE KEY-----\n"})
    run = builders.build_run(builders.build_call("bash", {"command": "sed -n 2p tls.pem"}, KEY_LINE), cwd=str(tmp_path))
    assert has_placeholder(Masker().with_runs(run).mask_all(run).trace[0].result)


def test_dsh_credentials_are_masked(tmp_path):
    document = """version: 1
refs: {ACME: plain-words-only}
records:
  llm/other: {kind: api-key, key: another-plain-key}
  account/default: {kind: grant, payload: {accessToken: login-token-text, issuer: example.com}}
"""
    masker = Masker.for_environment(b"key", write_files(tmp_path, {".credentials.yaml": document}))
    masked = masker.mask("plain-words-only another-plain-key login-token-text example.com api-key")
    assert [has_placeholder(word) for word in masked.split()] == [True, True, True, False, False]
    with pytest.raises(InvalidInputError, match="is not valid YAML"):
        Masker.for_environment(b"key", write_files(tmp_path, {".credentials.yaml": "refs: ["}))


@given(st.lists(st.text('abcXYZ019-_é中"\\/', min_size=8, max_size=12), min_size=1, max_size=12), st.text(max_size=5))
def test_known_secrets_never_survive_masking_and_the_original_matches(secrets, separator):
    text = f" {separator} ".join(secrets)
    (masked,) = Masker(secrets).mask_all([text])
    assert not any(secret in masked for secret in secrets)
    assert match_masked_text(masked, text)
    assert match_masked_text(f"x{masked}", f"y{text}") is None


@given(st.text(alphabet="AB_=#'\"\\ \n\r$:/@;1", max_size=60))
def test_any_dotenv_text_can_be_read(tmp_path_factory, text):
    masker = create_masker(tmp_path_factory.getbasetemp() / "any-dotenv", {".env": f"A_TOKEN=sunshine2019\nKEY={text}"})
    assert "sunshine2019" not in masker.mask(f"{text} sunshine2019")
