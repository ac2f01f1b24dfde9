"""`python -m unihead_models`, which is the `unihead` command, in a form that torchrun takes."""

from unihead_models.cli import main

if __name__ == "__main__":
    main()
