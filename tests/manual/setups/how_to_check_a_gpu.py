from tests.manual import dry_run

dry_run.enter_clone()
