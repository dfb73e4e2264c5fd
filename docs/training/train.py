"""Stands for a long training run: it resumes, saves as it goes, and saves when told to stop."""

import json
import signal
import time
from pathlib import Path

STATE = Path("checkpoints/state.json")


def main() -> None:
    stops: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stops.append(number))
    state = json.loads(STATE.read_text()) if STATE.exists() else {"step": 0, "loss": 4.0}
    print("starting at step", state["step"], flush=True)
    while state["step"] < 300_000 and not stops and not Path("enough").exists():
        time.sleep(0.2)
        state = {"step": state["step"] + 1, "loss": state["loss"] * 0.99}
        if state["step"] % 10 == 0:
            STATE.write_text(json.dumps(state))
    STATE.write_text(json.dumps(state))
    if not stops:
        Path("model.json").write_text(json.dumps(state))


if __name__ == "__main__":
    main()
