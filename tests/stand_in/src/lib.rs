//! A strict imitation of CANN, for tests.
