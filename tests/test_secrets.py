"""Tokens, keys and passwords stay out of the run folder, and a run asks for them again."""

import subprocess
import sys

import pytest

from runner import Experiment, secrets
from runner.config.printing import format_document, withhold_secrets
from runner.config.reading import read
from runner.errors import RunnerError

SECRET = "s3cr3t-VALUE"
CLIENT = """\
def client(token, password):
    return lambda outputs: [[token[0]] for _ in outputs]
"""


def leaks(folder, *texts):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return [path.name for path in files for text in texts if text.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("line", "environment", "stored"),
    [
        ("x=$HF_TOKEN", {"HF_TOKEN": SECRET}, 'x="{HF_TOKEN}"'),
        ("api_key=$MINE", {"MINE": SECRET}, 'api_key="{MINE}"'),
        ("x=$PASSWORD", {"PASSWORD": "1234"}, "x=$PASSWORD"),
        ("x=$JWT", {"JWT": "eyJhbGciOi1.eyJzdWIiOi2.abc"}, 'x="{JWT}"'),
        ('x={"Authorization": "Bearer {A}"}', {"A": SECRET}, 'x={"Authorization": "Bearer {A}"}'),
        ("x=$DB", {"DB": f"postgres://me:{SECRET}@db/x"}, 'x="{DB}"'),
        ('x=["ftp://me:{P}@host/{N}"]', {"P": SECRET, "N": "7"}, 'x=["ftp://me:{P}@host/7"]'),
        (f'x="https://me:{SECRET}@host/a"', {}, 'x="https://me:{S_X_SECRET}@host/a"'),
        (f'x="https://{SECRET}@host/a.git"', {}, 'x="https://{S_X_SECRET}@host/a.git"'),
        (
            f'x="https://host/a?v=2&sig={SECRET}&X-Amz-Credential=other"',
            {},
            'x="https://host/a?v=2&sig={S_X_SECRET}&X-Amz-Credential={S_X_SECRET_2}"',
        ),
        (f'password="{SECRET}"', {}, 'password="{S_PASSWORD_SECRET}"'),
        ('pad_token="<pad>"', {}, 'pad_token="<pad>"'),
        ('key="text"', {}, 'key="text"'),
        ('hf_tokenizer="bert-base"', {}, 'hf_tokenizer="bert-base"'),
        ('name="sk-en-transformer-2024"', {}, 'name="sk-en-transformer-2024"'),
        ("x=$TEXT_KEY", {"TEXT_KEY": "sentence"}, 'x="sentence"'),
        ("mask_token=$MASK", {"MASK": "MASK"}, 'mask_token="MASK"'),
        ("x=$MYTOKEN", {"MYTOKEN": SECRET}, 'x="{MYTOKEN}"'),
        ("x=$MYSQL_PWD", {"MYSQL_PWD": SECRET}, 'x="{MYSQL_PWD}"'),
        ("x=$DB", {"DB": "Server=h;Uid=me;Pwd=hunter22;"}, 'x="{DB}"'),
        ("x=$DB", {"DB": "redis://:p4ss%40word@h:1/0"}, 'x="{DB}"'),
        ("x=$SECRETKEY", {"SECRETKEY": SECRET}, 'x="{SECRETKEY}"'),
        ('x="sk-proj-a1B2c3D4e5F6g7H8i9J0"', {}, 'x="{S_X_SECRET}"'),
        ('x="https://host/services/T01/B02/abc"', {}, 'x="https://host/services/{S_X_SECRET}"'),
        ("x=$MAX_TOKENS", {"MAX_TOKENS": "4096"}, "x=4096"),
        ("x=$TOKEN_FILE", {"TOKEN_FILE": "a/b.txt"}, 'x="a/b.txt"'),
        ('x="ssh://git@host:22/a"', {}, 'x="ssh://git@host:22/a"'),
    ],
)
def test_a_secret_becomes_a_variable_that_gives_the_value_back(
    tmp_path, monkeypatch, line, environment, stored
):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    (path := tmp_path / "a.ini").write_text(f"[s]\n{line}\n")
    document = read(path)
    withheld = withhold_secrets(document)
    assert format_document(withheld.sections) == f"[s]\n{stored}\n"

    for name, value in withheld.secrets.items():
        monkeypatch.setenv(name, value)
    path.write_text(f"[s]\n{stored}\n")
    assert read(path).plain() == document.plain()


def test_hiding_leaves_the_rest_of_a_text(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", SECRET)
    text = f"GET https://me:abc@host/?token=xyz&page=2 failed with {SECRET}, pad_token=<pad>"
    hidden = "GET https://me:***@host/?token=***&page=2 failed with ***, pad_token=<pad>"
    assert secrets.hide(text) == hidden
    assert secrets.hide("db://me:abcde@host", keep_length=True) == "db://me:*****@host"


def test_a_secret_that_only_a_comment_or_a_diff_holds_is_hidden():
    assert secrets.hide('-h={"Authorization": "Bearer old"}') == '-h={"Authorization": "***"}'
    assert secrets.hide('# password="two words"') == '# password="***"'
    assert secrets.hide("# It was hf_a1B2c3D4e5F6g7H8i9J0.") == "# It was ***."
    harmless = 'h={"Authorization": "Bearer {MINE}", "pad_token": "x"}'
    assert secrets.hide(harmless) == harmless


def test_a_run_keeps_no_secret_and_asks_for_those_that_it_needs(project, monkeypatch):
    (project.folder / "mine.py").write_text(CLIENT)
    project.edit('output_series="target"', 'output_series="target"\npostprocess=<client>')
    project.append("[client]\nclass=mine.client\ntoken=$MINE\n# old: https://me:commented@host")
    project.edit("epochs=2", 'max_steps=1\nname="from {MINE}"\nval_preview_num_examples=0')
    project.edit('data=["train.src", "train.tgt"]', 'data=["train.src", "train.{TRAIN_SECRET}"]')
    monkeypatch.setenv("MINE", SECRET)
    monkeypatch.setenv("TRAIN_SECRET", "tgt")
    change = 'client.password="abc"'
    monkeypatch.setattr(sys, "argv", ["runner", "train", "-s", change])
    project.experiment(change).train()
    assert leaks(project.folder / "out", SECRET, "commented", '"abc', '\\"abc') == []

    monkeypatch.setenv("MINE", "a-new-token")
    project.experiment(change, "max_steps=2").train(resume=True)  # Only the token differs.
    monkeypatch.delenv("MINE")
    monkeypatch.delenv("TRAIN_SECRET")
    with pytest.raises(RunnerError, match=r"(?s)secret MINE.*secret CLIENT_PASSWORD_SECRET"):
        Experiment.load("out", quiet=True)
    monkeypatch.setenv("MINE", "again")
    monkeypatch.setenv("CLIENT_PASSWORD_SECRET", "abc")
    assert Experiment.load("out", quiet=True).predict(["a b"]) == ["a"]


def test_the_diff_covers_the_experiments_own_files_alone(project):
    (project.folder / "mine.py").write_text("def same(outputs):\n    return outputs\n")
    project.edit('output_series="target"', 'output_series="target"\npostprocess=mine.same')
    project.write("notes.env", ["KEY="])
    identity = "-c", "user.name=a", "-c", "user.email=a@example.invalid"
    for command in ["init"], ["add", "."], [*identity, "commit", "-m", "a"]:
        subprocess.run(["git", *command], cwd=project.folder, check=True, capture_output=True)
    project.write("notes.env", ["KEY=unrelated"])
    project.write("mine.py", [*project.lines("mine.py"), "# changed code"])
    project.edit("epochs=2", "epochs=0")
    project.experiment().initialize()
    diff = project.lines("out/git_diff")
    assert "+epochs=0" in diff
    assert "+# changed code" in diff
    assert leaks(project.folder / "out", "unrelated") == []
