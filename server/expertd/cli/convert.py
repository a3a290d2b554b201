"""`expertd convert`"""

from expertd.config.commands import ConvertConfig
from expertd.runtime.errors import ExpertdError


def convert(config: ConvertConfig) -> None:
    """Write a checkpoint's MoE layers and their settings as a folder that `serve` opens as it is."""
    from expertd.layers import conversion
    from expertd.layers.reading.ranks import Files, matching
    from expertd.layers.settings import SettingOverrides

    overrides = SettingOverrides.parse(config.set, config.preset)
    if not (paths := matching(config.source)):
        raise ExpertdError(f"no file matches {config.source}")
    for entry in conversion.convert(Files.of(paths), config.output, overrides):
        print(f"{entry.name} ({entry.kind})")
    print(f"Written to {config.output}")
