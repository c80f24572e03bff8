package testutil

import (
	"errors"
	"math/rand/v2"
	"net"
	"strconv"
	"syscall"
	"testing"
)

// ReserveAddress calls [ClaimAddress], and releases the address when the test ends.
func ReserveAddress(tb testing.TB) string {
	tb.Helper()
	address, release, err := ClaimAddress()
	NoError(tb, err)
	tb.Cleanup(release)
	return address
}

// ClaimAddress returns a loopback address that is the caller's until it calls release. The port
// is below the ephemeral range, and is claimed against other test processes by
// holding the UDP port of the same number.
func ClaimAddress() (address string, release func(), err error) {
	for range 1000 {
		port := 12000 + rand.IntN(18000)
		address = "127.0.0.1:" + strconv.Itoa(port)
		claim, err := net.ListenPacket("udp", address)
		if err != nil {
			continue
		}
		if canBind(port) {
			return address, func() { _ = claim.Close() }, nil
		}
		_ = claim.Close()
	}
	return "", nil, errors.New("no free port on the loopback interface")
}

// canBind does not listen: a child that is forked meanwhile has a copy of the
// socket until it has started, and a listener's copy would keep the port taken.
func canBind(port int) bool {
	socket, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM, 0)
	if err != nil {
		return false
	}
	defer func() { _ = syscall.Close(socket) }()
	syscall.CloseOnExec(socket)
	return syscall.SetsockoptInt(socket, syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1) == nil &&
		syscall.Bind(socket, &syscall.SockaddrInet4{Port: port, Addr: [4]byte{127, 0, 0, 1}}) == nil
}
