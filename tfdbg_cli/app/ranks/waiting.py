"""What a rank needs in order to wait for another."""

from tfdbg_cli.recording.rank_state import STALL_SECONDS, Activity, RankState

POLL_SECONDS = 0.02


def needs_others(state: RankState, since: float) -> bool:
    """Whether a rank waits in a collective, and not just in one that was about to complete at that time."""
    is_waiting = state.collective is not None and state.activity is Activity.RUNNING
    is_current = state.time > since or state.silent > 0  # an older state may tell of a wait that is over
    return is_waiting and (state.time > since + 1 or (is_current and state.stalled >= STALL_SECONDS))
