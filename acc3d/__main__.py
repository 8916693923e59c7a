"""`python -m acc3d`, which is also what `accelerate launch -m acc3d` runs."""

from acc3d.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
