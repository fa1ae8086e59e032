from support import make_op_yaml


def test_backends_option_reports_available_kernels_and_load_errors(write, cli):
    write("kernels.py", "def run(): ...")
    write("ops.yaml", make_op_yaml("reference: kernels:run\nkernels: {dsp: 'missing_driver:run'}"))
    status, out, err = cli("list", "ops.yaml", "--backends")
    assert (status, out.splitlines()[1].split()[-2]) == (0, "numpy")
    assert "test.Op is not available on 'dsp'" in err
    assert "No module named 'missing_driver'" in err
    assert "ge.DistributeBarrier" in cli("list")[1]
