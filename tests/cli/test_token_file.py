import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from expertd.cli.token_file import with_token
from expertd.config.groups import AuthConfig
from expertd.runtime.errors import ExpertdError


def token(path, given=None):
    return with_token(AuthConfig(cluster_token=given, cluster_token_file=path)).cluster_token


def test_those_that_start_together_agree_on_one_new_secret(tmp_path):
    def start(path):
        together.wait()
        return token(path)

    together, paths = threading.Barrier(8), [tmp_path / str(number) for number in range(10)]
    with ThreadPoolExecutor(8) as threads:
        found = [set(threads.map(start, [path] * 8)) for path in paths]
    assert found == [{path.read_text().strip()} for path in paths]
    assert len(set.union(*found)) == 10 and {len(one) for one in set.union(*found)} == {32}
    assert sorted(tmp_path.iterdir()) == paths and {path.stat().st_mode & 0o777 for path in paths} == {0o600}


def test_a_given_token_wins_and_a_users_file_is_read(tmp_path):
    path = tmp_path / "token"
    assert token(path, "given") == "given" and not path.exists()
    path.write_bytes("\ufeffsesame\r\n".encode())
    assert token(path) == "sesame"


@pytest.mark.parametrize("content", [b"", b"\n", b"two words", "sesame".encode("utf-16")])
def test_a_file_without_a_token_is_refused(tmp_path, content):
    (path := tmp_path / "token").write_bytes(content)
    with pytest.raises(ExpertdError, match="holds no cluster token"):
        token(path)


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(ExpertdError, match=r"cannot use .*absent/token .*: No such file"):
        token(tmp_path / "absent/token")
