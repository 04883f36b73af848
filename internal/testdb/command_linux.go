package testdb

import (
	"os"
	"os/exec"
	"os/user"
	"strconv"
	"syscall"
)

// Command prepares a server's process. It ends if this one dies, and under root it runs as the user postgres.
func Command(path string, args ...string) *exec.Cmd {
	cmd := exec.Command(path, args...)
	cmd.Dir = "/"
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGQUIT, Credential: serverUser()}
	return cmd
}

// ServerDir makes a temporary folder in which a [Command] may write.
func ServerDir() (string, error) {
	dir, err := os.MkdirTemp("", "dblease-server-")
	if owner := serverUser(); err == nil && owner != nil {
		err = os.Chown(dir, int(owner.Uid), int(owner.Gid))
	}
	return dir, err
}

func serverUser() *syscall.Credential {
	if os.Geteuid() != 0 {
		return nil
	}
	uid, gid := 65534, 65534 // nobody, where no package has made the user postgres
	if u, err := user.Lookup("postgres"); err == nil {
		uid, _ = strconv.Atoi(u.Uid)
		gid, _ = strconv.Atoi(u.Gid)
	}
	return &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}
}
