"""The worker: engine, scheduler, hand-off and step loop."""
