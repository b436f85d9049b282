// Loads a loopback server as httpx and requests do: a request's headers and body in two writes.
// wrk always sends them in one. Each body follows only after the other connections have had their
// turn. It prints what load.py's wrk script prints.
//
// Usage: load_apart PORT CONNECTIONS SECONDS HEADERS BODY
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

namespace {

struct Connection {
  int socket;
  double started;
  std::string answer;
};

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void require(bool condition, const char* what) {
  if (!condition) std::perror(what), std::exit(1);
}

void send_all(const Connection& connection, const std::string& text) {
  require(write(connection.socket, text.data(), text.size()) == ssize_t(text.size()), "write");
}

bool is_whole(const std::string& answer) {
  const size_t head = answer.find("\r\n\r\n");
  if (head == answer.npos) return false;
  const char* length = strcasestr(answer.c_str(), "content-length:");
  require(length, "an answer has no length");
  return answer.size() == head + 4 + std::atol(length + std::strlen("content-length:"));
}

}  // namespace

int main(int, char** arguments) {
  const sockaddr_in address{AF_INET, htons(std::atoi(arguments[1])), {htonl(INADDR_LOOPBACK)}};
  std::vector<Connection> connections(std::atoi(arguments[2]));
  const std::string headers = arguments[4], body = arguments[5];
  const int poller = epoll_create1(0), on = 1;
  std::vector<Connection*> idle;
  for (Connection& each : connections) {
    each.socket = socket(AF_INET, SOCK_STREAM, 0);
    setsockopt(each.socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    require(!connect(each.socket, (const sockaddr*)&address, sizeof address), "connect");
    epoll_event event{EPOLLIN, {&each}};
    epoll_ctl(poller, EPOLL_CTL_ADD, each.socket, &event);
    idle.push_back(&each);
  }
  std::vector<epoll_event> events(connections.size());
  std::vector<double> latencies;
  long failed = 0;
  const double start = now(), end = start + std::atof(arguments[3]);
  while (now() < end) {
    for (Connection* each : idle) each->started = now(), send_all(*each, headers);
    for (Connection* each : idle) send_all(*each, body);
    idle.clear();
    for (int i = epoll_wait(poller, events.data(), events.size(), 100); i-- > 0;) {
      Connection& each = *static_cast<Connection*>(events[i].data.ptr);
      char buffer[65536];
      const ssize_t size = read(each.socket, buffer, sizeof buffer);
      require(size > 0, "read");
      if (!is_whole(each.answer.append(buffer, size))) continue;
      failed += each.answer.compare(0, 12, "HTTP/1.1 200") != 0;
      latencies.push_back(1e3 * (now() - each.started));
      each.answer.clear();
      idle.push_back(&each);
    }
  }
  const size_t count = latencies.size();
  require(count > 0, "no answer");
  std::sort(latencies.begin(), latencies.end());
  std::printf("[%f, %f, %f, %ld]\n", count / (now() - start), latencies[count / 2],
              latencies[count * 99 / 100], failed);
}
