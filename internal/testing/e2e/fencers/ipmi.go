package fencers

import (
	"bufio"
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/quorate-go/quorate/eviction/fenceagent"
	"github.com/quorate-go/quorate/internal/testing/bmctest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// IPMIPassword is the password of [bmctest.Username] on a BMC of [StartIPMI].
const IPMIPassword = "s3c$r't=;x"

// ipmiHost is a second loopback address, because [testutil.ReserveAddress] holds the UDP port on the first.
const ipmiHost = "127.0.0.2"

const lanConfigFormat = `name "bmc"
set_working_mc 0x20
startlan 1
  addr %s %s
  priv_limit admin
  allowed_auths_callback md5
  allowed_auths_user md5
  allowed_auths_operator md5
  allowed_auths_admin md5
  guid a123456789abcdefa123456789abcdef
endlan
chassis_control "bash control"
user 2 true "%s" "%s" admin 10 md5
`

const emulatorCommands = `mc_setbmc 0x20
mc_add 0x20 0 no-device-sdrs 0x23 9 8 0x9f 0x1291 0xf02
mc_enable 0x20
`

// controlScriptFormat relays ipmi_sim's calls, "get power" and "set power 0", to serveSwitch.
const controlScriptFormat = `exec 3<>/dev/tcp/%s && echo "$*" >&3 && cat <&3`

// StartIPMI starts an IPMI 2.0 BMC on loopback that controls power, and returns fence_ipmilan with its options.
func StartIPMI(tb testing.TB, power bmctest.PowerSwitch) fenceagent.Agent {
	tb.Helper()
	programs, err := Install(tb.Context())
	testutil.NoError(tb, err)
	directory := tb.TempDir()
	_, port, _ := net.SplitHostPort(testutil.ReserveAddress(tb))
	for name, content := range map[string]string{
		"control":  fmt.Sprintf(controlScriptFormat, strings.Replace(serveSwitch(tb, power), ":", "/", 1)),
		"lan.conf": fmt.Sprintf(lanConfigFormat, ipmiHost, port, bmctest.Username, IPMIPassword),
		"bmc.emu":  emulatorCommands,
	} {
		testutil.NoError(tb, os.WriteFile(filepath.Join(directory, name), []byte(content), 0o600))
	}
	simulator := exec.CommandContext(tb.Context(), filepath.Join(programs, "ipmi_sim"), "-n", "-c", "lan.conf", "-f", "bmc.emu", "-s", ".")
	var output strings.Builder
	simulator.Dir, simulator.Env = directory, append(os.Environ(), "LD_LIBRARY_PATH="+programs)
	simulator.Stdout, simulator.Stderr, simulator.SysProcAttr = &output, &output, testutil.NewParentDeathAttributes()
	testutil.NoError(tb, simulator.Start())
	tb.Cleanup(func() {
		if _ = simulator.Wait(); tb.Failed() {
			tb.Logf("ipmi_sim:\n%s", output.String())
		}
	})
	ctx, cancel := context.WithTimeout(tb.Context(), 2*time.Minute)
	defer cancel()
	testutil.NoError(tb, testutil.Poll(ctx, "ipmi_sim", time.Minute, func(ctx context.Context) error {
		return exec.CommandContext(ctx, "ipmitool", "-I", "lanplus", "-C", "3", "-H", ipmiHost, "-p", port,
			"-U", bmctest.Username, "-P", IPMIPassword, "chassis", "power", "status").Run()
	}))
	return fenceagent.Agent{Program: "/usr/sbin/fence_ipmilan", Options: map[string]string{
		"ip": ipmiHost, "ipport": port, "lanplus": "true", "cipher": "3", "power_wait": "0",
		"username": bmctest.Username, "password": IPMIPassword,
		// The simulator forks a shell for each request, which can exceed the defaults of 2 s and 20 s under load.
		"ipmitool_timeout": "15", "power_timeout": "120",
	}}
}

// serveSwitch handles the requests of the control script until the test ends, and returns its address.
func serveSwitch(tb testing.TB, power bmctest.PowerSwitch) string {
	listener := testutil.Must(new(net.ListenConfig).Listen(tb.Context(), "tcp", "127.0.0.1:0"))
	var server sync.WaitGroup
	tb.Cleanup(func() { _ = listener.Close(); server.Wait() })
	server.Go(func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			switch request, _ := bufio.NewReader(conn).ReadString('\n'); strings.TrimSpace(request) {
			case "get power":
				fmt.Fprintln(conn, map[bool]string{true: "power:1", false: "power:0"}[power.IsOn()])
			case "set power 0":
				power.PowerOff(tb)
			case "set power 1":
				power.PowerOn(tb)
			}
			_ = conn.Close()
		}
	})
	return listener.Addr().String()
}
