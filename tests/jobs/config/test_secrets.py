"""What counts as a secret, and that none is stored, printed or rendered."""

import json

import pytest

from shardwork import JobError
from shardwork.connectors import secrets
from shardwork.connectors.errors import SetupError
from shardwork.connectors.secret_names import reads_as_secret
from shardwork.jobs.commands.status import job_to_retry
from shardwork.jobs.config.load import expand, read_job
from shardwork.jobs.deploy.job_export import export_job
from shardwork.jobs.output.format import StoredJob
from tests.support.harness import (
    changed,
    echo_job,
    files,
    invoke,
    job_file,
    jsonl,
    numbered,
    put,
    rows,
    run,
)

SECRET = """github_token githubToken GITHUB-TOKEN GITHUBTOKEN token token2 use_auth_token apiKey
APIKey APIkey apikey x-api-key api_keys api_key_prod openai_key OpenAIKey private_key db.password
PassWord dbpassword passwd db_pass pwd passphrase client_secret clientSecret secret_key_base
aws_secret_access_key aws_access_key_id AccountKey sas_token credentials_json Authorization auth
connection_string sentry_dsn github_pat cookie headers acme_token access_token_v2 token_github
TOKEN_PROD token_value auth_header privkey pinecone_key ngc_key"""
NOT_SECRET = """max_tokens maxTokens max_new_tokens eos_token eosToken pad_token_id token_id
stop_token sort_key sortKey key text_key primary_key kms_key monkey keywords tokenizer token_limit
author secretary password_file api_key_env secret_name token_url first_pass bypass role_arn"""


def test_a_name_reads_as_a_secret_in_any_spelling():
    assert [name for name in SECRET.split() if not reads_as_secret(name)] == []
    assert [name for name in NOT_SECRET.split() if reads_as_secret(name)] == []


def leaky_job(base, **options):
    backend = {"class": "tests.support.file_models:Leaky", "options": options}
    return echo_job(base, backend=backend, limits__max_failure_rate=1)


def holds(folder, text):
    return any(text.encode() in data for data in files(folder).values())


@pytest.mark.parametrize(
    "options",
    [
        {"github_token": "${PLAIN}"},
        {"hosts": [{"dbPassword": "${PLAIN}"}]},
        {"login": "${GITHUB_TOKEN}"},
        {"login": "me/${GITHUB_TOKEN}"},
    ],
)
def test_a_secret_is_not_stored_and_may_be_rotated(tmp_path, options):
    def job(value):
        return expand(leaky_job(tmp_path, **options), "", {"PLAIN": value, "GITHUB_TOKEN": value})

    put(tmp_path / "in/a.jsonl", numbered(4, fail=[1]))
    run(job("hunter-one"), limit=2)
    assert run(job("hunter-two")).complete
    written = rows(tmp_path / "out")
    assert "<secret>" in written["1"]["error_message"]
    assert written["0"]["types"] in ("str", "list")
    assert not holds(tmp_path / "out", "hunter")
    with pytest.raises(SetupError, match=r"secrets in backend\.options"):
        job_to_retry(f"{tmp_path}/out", [])


def test_an_option_that_was_a_secret_stays_one_when_it_is_given_plainly(tmp_path):
    put(tmp_path / "in/a.jsonl", numbered(4, fail=[1]))
    job = leaky_job(tmp_path, login="${GITHUB_TOKEN}", api_key="other")
    run(expand(job, "", {"GITHUB_TOKEN": "hunter-one"}))
    given = ["backend.options.api_key=new", "backend.options.login=hunter-two"]
    with pytest.raises(SetupError, match="secrets"):
        job_to_retry(f"{tmp_path}/out", given[:1])
    assert run(job_to_retry(f"{tmp_path}/out", given).model_dump(), retry=True).processed == 1
    assert "hunter" not in rows(tmp_path / "out")["1"]["error_message"]
    assert not holds(tmp_path / "out", "hunter")


def test_a_parameter_from_a_secrets_variable_is_sent_and_not_stored(tmp_path, http):
    put(tmp_path / "in/a.jsonl", numbered(1))
    job = http.job(tmp_path, backend__request__params={"user": "${API_KEY}"})
    run(expand(job, "", {"API_KEY": "hunter-one"}))
    assert http.requests[0].json["user"] == "hunter-one"
    assert not holds(tmp_path / "out/_shardwork", "hunter")


@pytest.mark.parametrize("name", ["max_tokens", "eos_token", "sort_key", "place"])
def test_other_options_are_compared(tmp_path, name):
    put(tmp_path / "in/a.jsonl", jsonl([{"id": 1, "token": "the"}]))
    variable = "PWD" if name == "place" else name.upper()
    job = changed(
        leaky_job(tmp_path, **{name: f"${{{variable}}}"}), input__keep={"token": "string"}
    )
    run(expand(job, "", {variable: "first"}))
    assert job_to_retry(f"{tmp_path}/out", []).input.keep == {"token": "string"}
    with pytest.raises(JobError, match=r"first.*second"):
        run(expand(job, "", {variable: "second"}))


def test_an_output_that_holds_a_secret_resumes_and_loses_it(tmp_path):
    put(tmp_path / "in/a.jsonl", jsonl({"id": n, "token": "the"} for n in range(4)))
    job = leaky_job(tmp_path, github_token="hunter-new", login="${API_KEY}", k=1)
    job = expand(changed(job, input__keep={"token": "string"}), "", {"API_KEY": "hunter-new"})
    run(job, limit=2)
    path = tmp_path / "out/_shardwork/job.json"
    stored = json.loads(path.read_text())
    first, second = ({"github_token": f"hunter-{n}", "login": "hunter-x", "k": 1} for n in "ab")
    stored["settings"] |= {"backend.options": second, "input.keep": {"token": "<secret>"}}
    change = {"at": "2020-01-01T00:00:00Z", "settings": {"backend.options": [first, second]}}
    path.write_text(json.dumps(stored | {"changes": [change], "with_secrets": ["input.keep"]}))

    with pytest.raises(JobError, match=r'"k": 1.*"k": 2') as refusal:
        run(changed(job, backend__options__k=2))
    assert "hunter" not in str(refusal.value)
    assert run(job).processed == 2
    assert not holds(tmp_path / "out", "hunter")
    assert json.loads(path.read_text())["settings"]["input.keep"] == {"token": "string"}


def test_all_of_a_stores_options_are_secrets():
    storage = {"az://tokens": {"options": {"user": "hunter"}}, "s3://": {"kms_key": "alias/a"}}
    redacted = secrets.redact({"storage": storage})
    assert redacted["storage"] == storage | {"az://tokens": {"options": "<secret>"}}
    assert list(secrets.find({"storage": storage})) == ["hunter"]
    stored = StoredJob(settings=redacted, defaulted=[], arrow_schema="")
    assert stored.nested_settings()["storage"] == storage | {"az://tokens": {}}


@pytest.mark.parametrize("target", ["kuberay", "container"])
def test_no_secret_is_rendered(tmp_path, monkeypatch, target):
    monkeypatch.setenv("DB_PWD", "hunter-two")
    job = leaky_job("s3://bucket", github_token="hunter-one", password=86753090, max_tokens=4242)
    arguments = job_file(tmp_path, job), tmp_path / "made/it", "--set=backend.options.a=${DB_PWD}"
    result = invoke("render", target, *arguments)
    assert result.returncode == 0, result.stderr
    made = tmp_path / ("made/it/job.yaml" if target == "container" else "made/it")
    text = made.read_text()
    assert [word in text for word in ("hunter", "86753090")] == [False, False]
    assert all(word in text for word in ("4242", "${DB_PWD}", "${SHARDWORK_GITHUB_TOKEN}"))


def test_a_secret_is_still_one_on_the_cluster_that_it_is_submitted_to(tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", "hunter-one")
    given = job_file(tmp_path, leaky_job(tmp_path, login="${GITHUB_TOKEN}"))
    sent = put(tmp_path / "sent.yaml", export_job(str(given), [], with_secrets=True).text)
    monkeypatch.delenv("GITHUB_TOKEN")
    job = read_job(str(sent))
    assert job.backend.options == {"login": "hunter-one"}
    assert secrets.redact(job.model_dump())["backend"]["options"] == {"login": "<secret>"}
