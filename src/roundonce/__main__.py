"""`python -m roundonce`."""

from roundonce.cli import app

if __name__ == "__main__":
    app(prog_name="roundonce")
