"""The operator action that ends the hold after a restore."""

from collections.abc import Sequence

from jetfleet_server.admin.recovery import recovery_view, resolve
from jetfleet_server.auth.actions import Action, on
from jetfleet_server.schemas.admin import RecoveryView


def resolve_recovery(action: Action, selectors: Sequence[str], adopt: bool) -> RecoveryView:
    action.to(f"{'Adopt' if adopt else 'Override'} what devices have after a restore, {on(selectors)}")
    with action.transaction("admin", while_held=True) as session:
        action.reaches(settled := resolve(session, selectors, adopt, action.who))
        return recovery_view(session).model_copy(update={"settled": settled})
