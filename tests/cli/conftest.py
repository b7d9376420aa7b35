import pytest

from shufflefl_mq.cli.main import main


@pytest.fixture
def shufflefl(tmp_path, monkeypatch, capsys):
    """Run a command line in this process, in an empty directory. Return its stdout, or its stderr if it fails."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("shufflefl_mq.cli.main.log_to_stderr", lambda _: None)

    def run_command(line, code=0):
        with pytest.raises(SystemExit) as exit_:
            main(line.split())
        out, errors = capsys.readouterr()
        assert exit_.value.code == code, errors
        return errors if code else out

    return run_command
