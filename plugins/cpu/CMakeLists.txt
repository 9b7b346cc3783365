cmake_minimum_required(VERSION 3.18)
project(tokenplane_cpu LANGUAGES CXX)

option(TOKENPLANE_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
find_package(Threads REQUIRED)
file(GLOB SOURCES CONFIGURE_DEPENDS native/*.cpp)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
link_libraries(Threads::Threads)
# With contraction off, the source alone decides each rounding, whatever tile a value falls in.
add_compile_options(-ffp-contract=off -fno-math-errno -Wall -Wextra)
if(TOKENPLANE_SANITIZE)
  add_compile_options(-O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

# Only products.cpp differs with VNNI, so the rest is compiled apart, and once for both kinds of AVX-512.
list(FILTER SOURCES EXCLUDE REGEX "/products[.]cpp$")

# Each instruction set gets a whole library, so the linker can never pick an inline function that was
# compiled for a wider one. It takes on the flags and the objects of its family.
function(add_kernels isa family)
  add_library(${isa} MODULE native/products.cpp)
  set_target_properties(${isa} PROPERTIES PREFIX "kernels_" SUFFIX ".so")
  target_link_libraries(${isa} PRIVATE ${family}_objects)
  target_compile_options(${isa} PRIVATE ${ARGN})
  install(TARGETS ${isa} LIBRARY DESTINATION tokenplane_cpu)
endfunction()

function(add_family isa)
  add_library(${isa}_objects OBJECT ${SOURCES})
  string(TOUPPER ${isa} name)
  target_compile_options(${isa}_objects PUBLIC -DTOKENPLANE_${name} ${ARGN})
  add_kernels(${isa} ${isa})
endfunction()

add_family(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  add_family(avx2 -mavx2 -mfma -mf16c)
  add_family(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  add_kernels(avx512_vnni avx512 -DTOKENPLANE_AVX512_VNNI -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_family(neon)
endif()
