from concurrent.futures import ThreadPoolExecutor

from threadpoolctl import ThreadpoolController

from snugfit.runtime.blas import serial_blas


def _threads():
    return [each["num_threads"] for each in ThreadpoolController().select(user_api="blas").info()]


def test_the_last_job_restores_blas_whichever_thread_began():
    before, first, second = _threads(), serial_blas(), serial_blas()
    with ThreadPoolExecutor(1) as other:
        other.submit(first.__enter__).result()
        with second:
            other.submit(first.__exit__, None, None, None).result()
            assert set(_threads()) == {1}
        assert _threads() == before
