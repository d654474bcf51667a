latentia_sources(self_check arena.cpp compare.cpp device_ops.cpp host_cache.cpp indexer_trial.cpp
                 self_check.cpp steps.cpp trial.cpp)
