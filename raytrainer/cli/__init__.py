"""The command line. Exit status: 0 on success, 2 for invalid input, 1 for any other failure.

The entry point imports this module before Ctrl-C is handled, so all imports are inside `main`.
"""

INTERRUPTED_EXIT_STATUS = 130  # 128 + SIGINT, as shells report it


def main() -> None:
    """Run the command in `sys.argv`. Ctrl-C exits without a traceback."""
    try:
        import gc

        from raytrainer.cli.interrupts import handle_interrupts

        gc.set_threshold(100_000)  # at the default, large imports trigger many collections
        with handle_interrupts():
            from raytrainer.cli.app import run_command

            run_command()
    except KeyboardInterrupt:
        raise SystemExit(INTERRUPTED_EXIT_STATUS) from None
