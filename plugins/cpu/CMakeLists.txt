cmake_minimum_required(VERSION 3.18)
project(tokenplane_cpu LANGUAGES CXX)

option(TOKENPLANE_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
find_package(Threads REQUIRED)
file(GLOB SOURCES CONFIGURE_DEPENDS native/*.cpp)

# Each instruction set gets a whole library, so the linker can never pick an inline function that was
# compiled for a wider one.
function(add_kernels isa)
  add_library(${isa} MODULE ${SOURCES})
  set_target_properties(${isa} PROPERTIES
    PREFIX "kernels_" SUFFIX ".so" CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
  string(TOUPPER ${isa} name)
  target_compile_definitions(${isa} PRIVATE TOKENPLANE_${name})
  # With contraction off, the source alone decides each rounding, whatever tile a value falls in.
  target_compile_options(${isa} PRIVATE -ffp-contract=off -fno-math-errno -Wall -Wextra ${ARGN})
  target_link_libraries(${isa} PRIVATE Threads::Threads)
  if(TOKENPLANE_SANITIZE)
    target_compile_options(${isa} PRIVATE -O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all)
    target_link_options(${isa} PRIVATE -fsanitize=address,undefined)
  endif()
  install(TARGETS ${isa} LIBRARY DESTINATION tokenplane_cpu)
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  add_kernels(avx2 -mavx2 -mfma -mf16c)
  set(AVX512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  add_kernels(avx512 ${AVX512})
  add_kernels(avx512_vnni ${AVX512} -mavx512vnni -DTOKENPLANE_AVX512)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_kernels(neon)
endif()
