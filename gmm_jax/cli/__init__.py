"""The `gmm-jax` command. Each command imports what it needs when it runs."""

import os
import pkgutil
import signal
import sys
from collections.abc import Sequence

from gmm_jax.cli import process
from gmm_jax.cli.arguments import parser
from gmm_jax.cli.process import Exit


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code. Without ``argv`` the process is ours to set up."""
    joined = False
    try:
        options = parser().parse_args(argv)
        if argv is None:
            process.prepare()
        joined = "coordinator" in options and process.join(options)
        if argv is None and not joined:
            # A scheduler's warning counts as Ctrl-C. A process that waits for peers would miss it.
            signal.signal(signal.SIGTERM, signal.default_int_handler)
        with process.piped_file_saved(options):
            code = pkgutil.resolve_name(f"gmm_jax.cli.{options.run}")(options)
        sys.stdout.flush()
    except SystemExit as stop:
        return int(stop.code or 0)
    except BrokenPipeError:
        # Python flushes again on its way out, and would complain.
        process.silence(sys.stdout.fileno())
        code = Exit.broken_pipe
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr, flush=True)
        code = Exit.interrupted
    except (ValueError, OSError, MemoryError) as error:
        print(f"error: {_one_line(error)}", file=sys.stderr, flush=True)
        code = Exit.error
    if joined and code not in (Exit.done, Exit.unsound):
        process.abandon(code)
    if argv is None and code == Exit.interrupted:
        # JAX may still be compiling on another thread, and would crash an orderly exit.
        os._exit(code)
    return int(code)


def _one_line(error: Exception) -> str:
    from gmm_jax.files import printable

    text = str(error)
    if isinstance(error, MemoryError):
        text = f"out of memory. Use fewer seeds, components or columns. {text}"
    elif isinstance(error, OSError) and error.filename:
        text = f"{error.filename}: {error.strerror}."
    return printable(text.strip())
