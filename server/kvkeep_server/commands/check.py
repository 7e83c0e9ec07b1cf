"""`kvkeep check`."""

import sys
import traceback
from typing import Annotated

import typer


def check(
    plugin: Annotated[str, typer.Argument(metavar="MODULE|FILE", help="The plug-in, as --plugin takes it.")],
    policy: Annotated[
        list[str] | None,
        typer.Option(metavar="SPEC", help="Check this spec. May be repeated. Default: each policy, with its defaults."),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME|DIR", help="For a policy that fits only this model. Default: tiny random ones."),
    ] = None,
) -> None:
    """Check that a plug-in's policies behave as kvkeep needs. Without --model, nothing is downloaded."""
    from kvkeep.errors import InputError, KvkeepError, PolicyError
    from kvkeep.evaluation.check.conformance import run_checks
    from kvkeep.policies.base import ScoredPolicy
    from kvkeep.policies.plugins import load_plugin
    from kvkeep.policies.registry import Registry

    registry, own = Registry([plugin]), load_plugin(plugin)
    try:
        chosen = [registry.parse(spec) for spec in policy or [each.model_fields["name"].default for each in own]]
    except InputError as error:
        raise error if policy else InputError(f"{error}; give a whole spec with --policy", "policy") from None
    for each in chosen:
        if not isinstance(each, ScoredPolicy) or type(each) not in own:
            raise InputError(f"{each.name} is not a policy of {plugin}", "policy")
        try:
            print(f"{each.name} passes: {', '.join(run_checks(each, model))}")
        except PolicyError as error:
            # Where the policy's own code raised, its author wants the line.
            if error.__cause__ and not isinstance(error.__cause__, KvkeepError):
                source = sys.modules[type(each).__module__].__file__
                frames = [at for at in traceback.extract_tb(error.__cause__.__traceback__) if at.filename == source]
                print(*traceback.format_list(frames), sep="", end="", file=sys.stderr)
                if not model and isinstance(error.__cause__, RuntimeError | IndexError):
                    print("If the policy is shaped for one model, name that model with --model.", file=sys.stderr)
            raise
