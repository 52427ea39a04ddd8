# Builds csrc/ into the extension module gradwire._core. pip runs this through scikit-build-core.
cmake_minimum_required(VERSION 3.18)
project(gradwire LANGUAGES NONE)

# Installs a text file with the reason in place of the core. The package still works without the
# core, and shows that reason to the user.
function(install_without_core reason)
  message(WARNING "Installing Gradwire without its shared-memory engine: ${reason}")
  file(WRITE "${CMAKE_BINARY_DIR}/_core_missing.txt" "${reason}")
  install(FILES "${CMAKE_BINARY_DIR}/_core_missing.txt" DESTINATION gradwire)
endfunction()

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  install_without_core("the engine needs Linux")
  return()
endif()

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  install_without_core("no C++ compiler was found at install time; install g++ and reinstall gradwire")
  return()
endif()
enable_language(CXX)

find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
if(NOT Python_Development.Module_FOUND)
  install_without_core("Python's headers were not found at install time; install python3-dev and reinstall gradwire")
  return()
endif()
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(sources module collectives kernels_portable point_to_point segment step_barrier tcp_collectives
    tcp_mesh waiter)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND sources kernels_avx2)
  set_source_files_properties(csrc/kernels_avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c;-mprfchw")
endif()
list(TRANSFORM sources REPLACE "(.+)" "csrc/\\1.cpp")

# The module is not stripped, so that --profile can name its functions.
nanobind_add_module(_core NOMINSIZE NOSTRIP ${sources})
# A fused multiply-add would round differently from one processor to another.
target_compile_options(_core PRIVATE -Wall -Wextra -ffp-contract=off)
target_link_libraries(_core PRIVATE Threads::Threads)
install(TARGETS _core LIBRARY DESTINATION gradwire)
