cmake_minimum_required(VERSION 3.18)
project(tokenplane_cpu LANGUAGES CXX)

option(TOKENPLANE_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
include(CheckCXXSourceCompiles)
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

# Only products.cpp uses dot-product instructions, so the rest is compiled apart, once for each family.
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

# A family with one more instruction. It is left out if the compiler or the assembler is too old for that.
function(add_variant isa family flag instruction)
  string(TOUPPER ${isa} name)
  set(CMAKE_REQUIRED_FLAGS ${flag})
  check_cxx_source_compiles("int main() { __asm__(\"${instruction}\"); }" CAN_BUILD_${name})
  if(CAN_BUILD_${name})
    add_kernels(${isa} ${family} -DTOKENPLANE_${name} ${flag})
  else()
    message(WARNING "The ${isa} kernels are left out, as this compiler cannot build them. ${family} takes their place.")
  endif()
endfunction()

add_family(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  add_family(avx2 -mavx2 -mfma -mf16c)
  add_variant(avx2_vnni avx2 -mavxvnni "{vex} vpdpbusd %ymm0, %ymm1, %ymm2")
  add_family(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  add_variant(avx512_vnni avx512 -mavx512vnni "vpdpbusd %zmm0, %zmm1, %zmm2")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  # A tile takes nearly every register. Scheduling its loads early, before registers are assigned, would spill some.
  if(CMAKE_CXX_COMPILER_ID MATCHES "Clang")
    set_source_files_properties(native/products.cpp PROPERTIES COMPILE_OPTIONS "-mllvm;-enable-misched=false")
  else()
    set_source_files_properties(native/products.cpp PROPERTIES COMPILE_OPTIONS -fno-schedule-insns)
  endif()
  add_family(neon)
  add_variant(neon_dotprod neon -march=armv8.2-a+dotprod "sdot v0.4s, v1.16b, v2.16b")
  add_variant(neon_i8mm neon -march=armv8.2-a+dotprod+i8mm "usmmla v0.4s, v1.16b, v2.16b")
endif()
