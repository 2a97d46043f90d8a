import io
from contextlib import redirect_stderr, redirect_stdout
from types import SimpleNamespace

from finetune_app.cli.commands import main


def command(*arguments, status=0):
    """What `finetune-app` writes to `out` and `err`, run in this process."""
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        found = main(list(map(str, arguments)))
    assert found == status, err.getvalue()
    return SimpleNamespace(out=out.getvalue(), err=err.getvalue())
