from tests.manual.dry_run import enter_clone

enter_clone()
