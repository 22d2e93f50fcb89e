"""A forked child can use an accumulator that another thread of the parent was updating."""

from tests.support.subprocesses import linux_only, run_python_code


@linux_only
def test_a_child_forked_during_a_merge_keeps_the_earlier_rows_and_adds_its_own():
    code = """
    import os, signal, threading, warnings
    import fastreg as fr
    from fastreg._solvers.gram_statistics import GramStatistics

    warnings.simplefilter("ignore", DeprecationWarning)  # Python's own, about forking with threads
    accumulator = fr.Accumulator().update([0, 1], [1, 3])
    merge, is_merging, may_finish = GramStatistics.merge, threading.Event(), threading.Event()

    def merge_slowly(first, second):
        GramStatistics.merge = merge
        is_merging.set()
        may_finish.wait()
        return merge(first, second)

    GramStatistics.merge = merge_slowly
    thread = threading.Thread(target=accumulator.update, args=([7, 8, 9], [0, 0, 0]))
    thread.start()
    is_merging.wait()
    if not (child := os.fork()):
        signal.alarm(30)
        fit = accumulator.update([2, 3], [5, 7]).fit()
        print(fit.n_obs, fit.params.round(9), flush=True)
        os._exit(0)
    os.waitpid(child, 0)
    may_finish.set()
    thread.join()
    print(accumulator.n_rows)
    """
    assert run_python_code(code, prelude="").splitlines() == ["4 [1. 2.]", "5"]
