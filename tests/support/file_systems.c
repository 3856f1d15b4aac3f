/* Under LD_PRELOAD, makes a folder behave as a mounted bucket does. LACKS_BELOW names it, and LACKS what it refuses. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static int lacks(const char *what, const char *path, int error) {
  const char *list = getenv("LACKS"), *root = getenv("LACKS_BELOW");
  if (!list || !root || !path || !strstr(list, what) || strncmp(path, root, strlen(root))) return 0;
  errno = error;
  return 1;
}

int rename(const char *from, const char *to) {
  struct stat found;
  int is_folder = !lstat(from, &found) && S_ISDIR(found.st_mode);
  if (lacks(is_folder ? "folder-rename" : "file-rename", from, ENOSYS)) return -1;
  if (is_folder && strstr(to, "/step-") && lacks("a-moment", from, EIO)) return -1;
  return REAL(rename)(from, to);
}

int chmod(const char *path, mode_t mode) { return lacks("modes", path, EPERM) ? -1 : REAL(chmod)(path, mode); }
int link(const char *from, const char *to) { return lacks("links", to, ENOSYS) ? -1 : REAL(link)(from, to); }
int symlink(const char *from, const char *to) { return lacks("links", to, ENOSYS) ? -1 : REAL(symlink)(from, to); }

int utimensat(int folder, const char *path, const struct timespec times[2], int flags) {
  return lacks("times", path, EPERM) ? -1 : REAL(utimensat)(folder, path, times, flags);
}

int fsync(int descriptor) {
  char name[64], path[4096] = "";
  snprintf(name, sizeof name, "/proc/self/fd/%d", descriptor);
  return readlink(name, path, sizeof path - 1) > 0 && lacks("fsync", path, EINVAL) ? -1 : REAL(fsync)(descriptor);
}
