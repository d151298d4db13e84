cmake_minimum_required(VERSION 3.19)
project(jaxaccel LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()
if(WIN32 OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(WARNING "The CPU kernels need GCC or Clang on Linux or macOS. jaxaccel will use its slow XLA path.")
  return()
endif()

option(JAXACCEL_RUNNER "Build the kernels into a test program that needs no XLA, in place of the library" OFF)
option(JAXACCEL_EMULATE_AVX512 "Compile the AVX-512 path through SIMDe, to test it on any x86 CPU" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(cpu ${CMAKE_CURRENT_SOURCE_DIR}/jaxaccel/kernels/cpu)

# The table of formats is made from their descriptions in Python. The file is touched only if its text changes.
find_package(Python REQUIRED COMPONENTS Interpreter)
set(formats ${CMAKE_CURRENT_SOURCE_DIR}/jaxaccel/formats)
file(GLOB fitted CONFIGURE_DEPENDS ${formats}/fitted/*.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${cpu}/format_table.py ${formats}/spec.py ${fitted})
execute_process(COMMAND ${Python_EXECUTABLE} ${cpu}/format_table.py OUTPUT_VARIABLE table COMMAND_ERROR_IS_FATAL ANY)
file(CONFIGURE OUTPUT generated/format_table.inc CONTENT "@table@" @ONLY)

add_library(kernels OBJECT ${cpu}/isa.cc ${cpu}/isa_portable.cc ${cpu}/ops.cc ${cpu}/parallel.cc)
target_sources(kernels PRIVATE ${cpu}/program.cc ${cpu}/strided_attention.cc)
target_sources(kernels PRIVATE ${cpu}/convolution.cc ${cpu}/epilogue.cc ${cpu}/grouped.cc ${cpu}/stack.cc)
target_include_directories(kernels PUBLIC ${cpu})
# CMake would make an include directory absolute, and ccache would then miss in each new build folder.
target_compile_options(kernels PUBLIC -Igenerated)
target_compile_options(kernels PRIVATE -Wall -Wextra -ffp-contract=fast -fno-math-errno)
find_package(Threads REQUIRED)
target_link_libraries(kernels PUBLIC Threads::Threads)

# Only an instruction set's own file gets its flags, so the library loads on any CPU of the architecture.
function(add_isa name)
  target_sources(kernels PRIVATE ${cpu}/isa_${name}.cc)
  set_source_files_properties(${cpu}/isa_${name}.cc PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|amd64|AMD64")
  target_compile_definitions(kernels PRIVATE JAXACCEL_X86)
  add_isa(avx2 -mavx2 -mfma -mf16c)
  if(JAXACCEL_EMULATE_AVX512)
    target_compile_definitions(kernels PRIVATE JAXACCEL_EMULATE_AVX512)
    add_isa(avx512 -Wno-psabi)
  else()
    # GCC 12 warns about its own AVX-512 headers.
    set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c -Wno-uninitialized)
    add_isa(avx512bw ${avx512})
    add_isa(avx512 ${avx512} -mavx512vnni)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  target_compile_definitions(kernels PRIVATE JAXACCEL_ARM)
  # GCC's early scheduling hoists a whole group's loads, and spills.
  add_isa(neon -march=armv8.2-a+dotprod $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
endif()

if(JAXACCEL_RUNNER)
  add_executable(runner tests/kernels/runner.cc)
  target_link_libraries(runner PRIVATE kernels)
  return()
endif()

execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

add_library(_native MODULE ${cpu}/ffi.cc ${cpu}/ffi_products.cc ${cpu}/ffi_convolution.cc)
target_sources(_native PRIVATE ${cpu}/ffi_attention.cc ${cpu}/ffi_cached_attention.cc)
target_include_directories(_native SYSTEM PRIVATE ${jaxlib}/include)
target_link_libraries(_native PRIVATE kernels)
set_target_properties(_native PROPERTIES PREFIX "" SUFFIX ".so")
install(TARGETS _native LIBRARY DESTINATION jaxaccel/kernels/cpu)
