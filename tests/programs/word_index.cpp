// Ordinary C++ with containers and strings. For each number read, it indexes that many words.
#include <iostream>
#include <map>
#include <memory>
#include <random>
#include <sstream>
#include <vector>

int main()
{
    std::mt19937 random(1);

    for (int words; std::cin >> words; std::cout << "done" << std::endl) {
        std::map<std::string, std::vector<std::shared_ptr<std::string>>> index;

        for (int i = 0; i < words; i++) {
            std::ostringstream word;

            word << "a-rather-long-word-" << random() % 20000;
            index[word.str()].push_back(std::make_shared<std::string>(word.str()));
        }
    }
}
