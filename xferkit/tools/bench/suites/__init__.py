"""One benchmark a module. Each has a generator `cases(setup)`."""

import pkgutil


def suite_names() -> list[str]:
    found = pkgutil.iter_modules(__path__)
    return [one.name.replace("_", "-") for one in found if one.name[0] != "_"]
