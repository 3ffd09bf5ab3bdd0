#!/usr/bin/env bash
# usage: check.sh [measure]
#
# Checks the hook and the ferrule command on a GPU, all at once. Each check prints PASS or FAIL. The logs
# are left in $OUT if that is set. LIMIT is the seconds that the checks may take. With `measure`, it
# times them instead, on a GPU that nothing else may be using.
set -uo pipefail
archive=$(dirname "$(realpath "${BASH_SOURCE[0]}")")/programs.tar.xz
work=$(mktemp --directory)
trap 'rm -r "$work"' EXIT
cd "$work" && tar --extract --xz --file "$archive" || exit

export CUDA_TEST_DRIVER=gpu PYTHONUNBUFFERED=1 RUST_BACKTRACE=0 PATH=$work:$PATH
export OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1
# candle's programs need cuBLAS and its like: PyTorch's, or else the toolkit's.
wheels=$(python3 -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/nvidia/cu13/lib
export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$wheels:${CUDA_HOME:-/usr/local/cuda}/lib64
limit=${LIMIT:-240}

if [[ ${1:-} == measure ]]; then
    timeout "$limit" python3 measure_run.py "${@:2}"
    exit
fi

names=()
start() {
    local name=$1
    shift
    names+=("$name")
    (FERRULE_RUNTIME_DIR=$work/$name.programs timeout --kill-after=2 "$limit" "$@" >"$name.log" 2>&1
    echo "$? after $SECONDS s" >"$name.status") &
}
start run python3 check_run.py --limit $((limit - 15))
start candle python3 check.py .
start torch-without python3 check_hook.py without
start torch-default python3 check_hook.py default
start torch-whole python3 check_hook.py whole
start torch-caps python3 check_cap.py
start test-hook ./test-hook --test-threads=3
start test-preload ./test-preload --test-threads=1
start test-run ./test-run --test-threads=4 --skip own::
start cuda-core-program ./test-run own::
start doctor ./ferrule doctor
wait

{
    for name in "${names[@]}"; do
        grep -E '^(PASS|FAIL) ' "$name.log"
        sed -nE "s/^test (\S+) \.\.\. FAILED$/FAIL $name: \1/p" "$name.log"
        status=$(<"$name.status")
        [[ $status == 0\ * ]] && echo "PASS $name ended with $status" || echo "FAIL $name ended with $status"
    done
    without=$(grep '^losses ' torch-without.log)
    for mode in default whole; do
        [[ -n $without && $without == "$(grep '^losses ' "torch-$mode.log")" ]] && verdict=PASS || verdict=FAIL
        echo "$verdict PyTorch, $mode: training gives the same losses, bit for bit"
    done
} >verdicts

for name in "${names[@]}"; do
    [[ $(<"$name.status") == 0\ * ]] || { echo "--- $name"; tail -n 25 "$name.log" | cut -c -200; }
done
cat verdicts
[[ -n ${OUT:-} ]] && tail -n +1 ./*.log >"$OUT/hook-checks.log"
! grep -q '^FAIL' verdicts
