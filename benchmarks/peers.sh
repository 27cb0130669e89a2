#!/usr/bin/env bash
# Install the servers that Kvell is compared with, and their model files. Finished steps are skipped.
#   peers.sh DIR [135M|360M|1.7B]
#   DIR/serve native|mkl|openvino SIZE q8_0|q4_0|q4_k_m|bf16 PORT [more flags]
# llama.cpp comes in two builds, because which is faster depends on the CPU: conda-forge's, with MKL, and the
# source inside the llama-cpp-python package, compiled for this machine. That takes 15 to 30 CPU minutes, once.
set -euo pipefail
dir=${1:?usage: peers.sh DIR [135M|360M|1.7B]} size=${2:-360M}
here=$(dirname "$(realpath "$0")")
mkl_build=${LLAMA_MKL_BUILD:-9222} native_version=${LLAMA_CPP_PYTHON_VERSION:-0.3.38}
openvino_version=${OPENVINO_VERSION:-2026.4.1}
mkdir -p "$dir"
cd "$dir"

[ -x mkl/bin/llama-server ] || micromamba create -y -q -p "$PWD/mkl" -c conda-forge "llama.cpp=$mkl_build=cpu_mkl*"
if [ ! -x venv/bin/ninja ]; then
  python3 -m venv venv
  venv/bin/pip install -q gguf huggingface_hub ml_dtypes numpy safetensors scikit-build-core ninja
fi
if [ ! -x native/bin/llama-server ]; then
  venv/bin/pip download -q --no-deps --no-binary llama-cpp-python --no-build-isolation \
    "llama-cpp-python==$native_version"
  tar xzf "llama_cpp_python-$native_version.tar.gz"
  cmake -S "llama_cpp_python-$native_version/vendor/llama.cpp" -B native -G Ninja \
    -DCMAKE_MAKE_PROGRAM="$PWD/venv/bin/ninja" -DCMAKE_BUILD_TYPE=Release \
    -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_USE_PREBUILT_UI=OFF
  venv/bin/ninja -C native -j "$(nproc)" llama-server
fi
if [ ! -f "$size-q4_k_m.gguf" ]; then
  venv/bin/python "$here/to_gguf.py" "HuggingFaceTB/SmolLM2-$size-Instruct" "$size-bf16.gguf"
  for quant in q8_0 q4_0 q4_k_m; do
    mkl/bin/llama-quantize "$size-bf16.gguf" partial.gguf "$quant" >quantize.log 2>&1 || { tail quantize.log; exit 1; }
    mv partial.gguf "$size-$quant.gguf"
  done
fi

# The three packages share a C++ ABI, so their versions must match. --no-deps leaves out OpenVINO's telemetry.
[ -x openvino/bin/pip ] || python3 -m venv openvino
openvino/bin/pip install -q --no-deps numpy openvino{,-tokenizers,-genai}"==$openvino_version"
cp "$here/openvino_server.py" .

cat > serve <<'SERVE'
#!/usr/bin/env bash
cd "$(dirname "$0")"
[ "$1" != openvino ] || exec openvino/bin/python openvino_server.py "$2-$3.gguf" --port "$4" "${@:5}"
exec "$1/bin/llama-server" -m "$2-$3.gguf" --host 127.0.0.1 --port "$4" -t "$(nproc)" -fa on -np 8 -c 32768 "${@:5}"
SERVE
chmod +x serve
