// A gRPC health service, and a client that reports the status of each of its calls.
package main

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"net"
	"os"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/health"
	pb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"
)

var (
	ca      = flag.String("ca", "", "the root that the server's chain ends in")
	calls   = flag.Int("calls", 1, "unary calls from each caller")
	callers = flag.Int("callers", 1, "callers at once, on one connection")
	service = flag.String("service", "", "the name to ask about; only the empty one is known")
	watch   = flag.Bool("watch", false, "make streaming calls, and read one message of each")
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func serve() {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	server := grpc.NewServer()
	pb.RegisterHealthServer(server, health.NewServer())
	fmt.Println(listener.Addr(), "is open")
	log.Fatal(server.Serve(listener))
}

func call(client pb.HealthClient) error {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	request := &pb.HealthCheckRequest{Service: *service}
	if !*watch {
		_, err := client.Check(ctx, request)
		return err
	}
	stream, err := client.Watch(ctx, request)
	if err == nil {
		_, err = stream.Recv()
	}
	return err
}

func main() {
	flag.Parse()
	if flag.Arg(0) == "serve" {
		serve()
	}
	trust := grpc.WithTransportCredentials(must(credentials.NewClientTLSFromFile(*ca, "")))
	client := pb.NewHealthClient(must(grpc.Dial(flag.Arg(0), trust, grpc.WithNoProxy())))

	var lock sync.Mutex
	var running sync.WaitGroup
	seen := map[string]int{}
	for caller := 0; caller < *callers; caller++ {
		running.Add(1)
		go func() {
			defer running.Done()
			for index := 0; index < *calls; index++ {
				code := status.Code(call(client))
				lock.Lock()
				seen[code.String()]++
				lock.Unlock()
			}
		}()
	}
	running.Wait()
	json.NewEncoder(os.Stdout).Encode(seen)
}
