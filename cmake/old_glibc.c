// glibc 2.32 added this flag, which libstdc++'s headers read to skip atomic operations. Zero is
// always correct.
char __libc_single_threaded = 0;
