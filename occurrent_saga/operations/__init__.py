"""Reading a store and operating on it: Reader, Admin, waits and release checks."""
