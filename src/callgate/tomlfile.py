"""The TOML files that users write."""

import os
from pathlib import Path
from typing import Any

from callgate.errors import ConfigError


def read_toml(path: str | os.PathLike[str], what: str) -> dict[str, Any]:
    import tomllib

    try:
        return tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"Can't read the {what} {Path(path).absolute()}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"The {what} {path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"The {what} {path} is not valid TOML: {error}.") from None
