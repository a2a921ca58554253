"""The same command line as the installed `gapa`."""

from gapa_lightning.cli import main

if __name__ == "__main__":
    main()
